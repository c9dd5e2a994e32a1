"""A seeded search for a workflow and a schedule under which a promise breaks."""

from collections import Counter

import hypothesis
from hypothesis import HealthCheck, Phase
from properties.generating import SCHEDULES, WORKFLOWS
from properties.simulation import simulate


def seeded(seed, examples, *, shrinks=True):
    """Decorates a `@given` function. The same seed gives the same examples, with the same hypothesis."""
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
    )
    return lambda test: hypothesis.seed(seed)(settings(test))


def search(seed, examples, workflows=WORKFLOWS, *, shrinks=True):
    """Raises Broken, with the arguments to give `simulate` in its notes. Else gives what was tried."""
    counts = Counter()

    @seeded(seed, examples, shrinks=shrinks)
    @hypothesis.given(workflows, SCHEDULES)
    def simulate_one(tree, schedule):
        hypothesis.note(f"Found with seed {seed}.")
        counts.update(simulate(tree, schedule), runs=1)

    simulate_one()
    return counts
