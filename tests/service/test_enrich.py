"""`examples/enrich`, against its own HTTP server, which counts and refuses by itself."""

import re
import runpy
import shutil

import pytest
from formats.restoring import on_both_stores
from support.throttled import API, EXAMPLE, share_the_api


def test_a_batch_stays_within_the_apis_limits_and_shows_what_it_spends(project):
    shutil.copy(EXAMPLE / "flow.py", project.folder)
    rows = [f"large,note {number}" for number in range(45)]
    (project.folder / "notes.csv").write_text("\n".join(["tenant,text", *rows, "small,memo"]))
    with API["Api"]() as api:
        said = project.jalon("batch", "flow.py:enrich", "notes.csv", env={"ENRICH_URL": api.url}).stderr
    assert (len(api.served), api.refusals) == (46, [])
    assert "46 done · 0.092 spent" in said


@pytest.mark.chaos
def test_the_demo_runs(capfd, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setenv("ENRICH_URL", "")
    monkeypatch.setenv("JALON_DB", "")
    runpy.run_path(str(EXAMPLE / "demo.py"), run_name="__main__")
    out, err = capfd.readouterr()
    assert "The API served 300 calls, for 0.60" in out
    # A request that a busy machine delays by over 50 ms is counted in the server's next second.
    assert re.search(r"It refused [0-2]\.", out)
    assert any("█" in line and " spent · " in line for line in err.splitlines())


@pytest.mark.chaos
@on_both_stores
def test_three_processes_share_the_api_while_one_is_killed(tmp_path, url):
    report = share_the_api(tmp_path, url or tmp_path / "journal.db", backlog=1500, calls=80)
    assert (report.refusals, report.calls_in_the_pause, report.in_use_at_the_end) == ([], 0, 0)
    assert max(report.overtakers) < 100
