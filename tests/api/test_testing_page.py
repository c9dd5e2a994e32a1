"""The code of the testing page runs, and fails as the page says."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).resolve().parents[2] / "docs/testing.md").read_text()
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))


@pytest.mark.chaos
def test_the_pages_tests_pass(project):
    calls = [f"{name}()" for name in re.findall(r"def (test_\w+)", CODE)]
    assert len(calls) == 2
    (project.folder / "page.py").write_text("\n".join([CODE, *calls]))
    assert project.python("page.py").stderr == ""


def test_a_wrong_reconcile_fails_with_the_pages_message(project):
    wrong = CODE.replace("if (step.key, amount) not in step.resources.payments:", "if True:")
    sweep = "try: test_a_refund_survives_a_crash_anywhere()\nexcept AssertionError as failure: print(failure)"
    (project.folder / "page.py").write_text(f"{wrong}\n{sweep}")
    assert [project.python("page.py").stdout] == re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
