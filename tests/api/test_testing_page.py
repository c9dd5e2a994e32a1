"""The code of the testing page runs, and fails as the page says."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).resolve().parents[2] / "docs/testing.md").read_text()
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
OUTPUTS = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.chaos
def test_the_pages_tests_pass(project):
    calls = [f"{name}()" for name in re.findall(r"def (test_\w+)", CODE)]
    assert len(calls) == 3
    (project.folder / "page.py").write_text("\n".join([CODE, *calls]))
    assert project.python("page.py").stderr == ""


def test_a_wrong_reconcile_fails_with_the_pages_message(project):
    wrong = CODE.replace("if (step.key, amount) not in step.resources.payments:", "if True:")
    sweep = "try: test_a_refund_survives_a_crash_anywhere()\nexcept AssertionError as failure: print(failure)"
    (project.folder / "page.py").write_text(f"{wrong}\n{sweep}")
    assert [project.python("page.py").stdout] == OUTPUTS[:1]


FINDING = """
def one_hold(run, held):
    assert held == {"12A"}

asyncio.run(crash_sweep(book("12A"), script=Script(approve=True), setup=set, check=one_hold))
from hypothesis import seed
try:
    seed(1)(a_cancelled_booking_holds_no_seat)()
except AssertionError as failure:
    print(*failure.__notes__, sep="\\n")
"""


@pytest.mark.chaos
def test_the_bug_that_the_sweep_passes_is_found_as_the_page_says_and_its_fix_holds(project):
    (project.folder / "page.py").write_text(CODE + FINDING)
    printed = project.python("page.py").stdout
    assert all(line.strip() in printed for line in OUTPUTS[1].splitlines()), printed
    fixed = CODE.replace("    await hold(seat)\n    try:\n", "    try:\n        await hold(seat)\n")
    (project.folder / "page.py").write_text(fixed + FINDING)
    assert project.python("page.py").stdout == ""
