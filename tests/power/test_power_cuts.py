"""A power cut loses all that wasn't synced, which a killed process doesn't."""

import os
import random
import shutil
import sys

import pytest
from power.disk import Disk, build_shim
from power.faults import faults_of, missing_effects
from power.workload import Workload
from support.project import KILLED

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="Needs Linux and gcc (on Debian: apt-get install gcc)"
)

SEED = int(os.environ.get("SEED") or 1)
CUTS = int(os.environ.get("CUTS") or 16)
DIES_IN_ITS_THIRD_STEP = """
    import struct

    @jalon.step
    def pay(number: int):
        with open(os.environ["POWER_SWITCH"], "rb") as switch:
            probe.mark(f"{number} {struct.unpack('q', switch.read())[0]}")
        if number == 3:
            probe.die_once()

    @jalon.workflow
    async def main():
        for number in (1, 2, 3):
            await pay(number)
"""


@pytest.fixture
def store():
    return "sqlite"


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def disk(tmp_path, shim):
    return Disk(tmp_path, shim)


def cut_in_the_third_step(project, disk, **variables):
    project.write(DIES_IN_ITS_THIRD_STEP)
    disk.power_on()
    project.run(code=KILLED, env=disk.environment | variables, fresh=True)
    disk.lose_unsynced()


def assert_no_step_runs_again(project, disk):
    [doubt] = project.run(code=3, env={"POWER_SWITCH": str(disk.switch)})["requests"]
    assert (doubt["kind"], doubt["subject"]["input"], len(project.effects)) == ("doubt", {"number": 3}, 3)


def cut_again_and_again(workload, cuts):
    """Gives the faults after the first cut that has any."""
    rng = random.Random(SEED)
    for number in range(1, cuts + 1):
        # Some come early, while the last cut is being recovered from.
        workload.run_until_cut(rng.randint(2, 30) if rng.random() < 0.2 else rng.randint(30, 200))
        workload.disk.lose_unsynced(tearing=None if number % 2 else rng)
        if faults := [f"After cut {number} of seed {SEED}: {fault}" for fault in faults_of(workload)]:
            return faults
    return []


def test_each_step_comes_after_an_fsync_and_does_not_run_again_after_a_power_cut(project, disk):
    project.db = disk.root / "journal.db"
    cut_in_the_third_step(project, disk)
    first, second, third = (int(effect.split()[1]) for effect in project.effects)
    assert first > second > third, "each fsync counts the switch down"
    assert_no_step_runs_again(project, disk)


@pytest.mark.chaos
@pytest.mark.parametrize("home", ["home", "new/folders/home"])
def test_a_home_that_jalon_has_made_survives_a_power_cut(project, disk, home):
    project.db = disk.root / home / "journal.db"
    cut_in_the_third_step(project, disk, JALON_DB="", JALON_HOME=str(disk.root / home))
    assert project.db.exists()
    assert_no_step_runs_again(project, disk)


@pytest.mark.chaos
@pytest.mark.timeout(120 + CUTS * 20)
def test_power_cuts_repeat_no_effect_and_lose_nothing_that_was_acknowledged(tmp_path, disk):
    workload = Workload(tmp_path, disk)
    assert cut_again_and_again(workload, CUTS) == []
    workload.finish()
    workload.disk.lose_unsynced()
    assert [*faults_of(workload), *missing_effects(workload)] == []
    assert {"start", "approval", "signal"} <= {kind for kind, _, _ in workload.acknowledged}


@pytest.mark.chaos
def test_the_same_cuts_find_a_loss_when_the_logs_fsyncs_are_ignored(tmp_path, disk):
    disk.environment["POWER_IGNORED"] = "-wal"
    faults = cut_again_and_again(Workload(tmp_path, disk), 16)
    assert any(fault.endswith(("is lost", "times")) for fault in faults), faults
