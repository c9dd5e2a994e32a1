import os

import pytest

from jalon.providers.tools import listing
from jalon.providers.tools.search import Glob, Grep, glob, grep
from jalon.providers.tools.workspace import Workspace

FILES = {
    ".gitignore": "build/\n*.log\n",
    ".git/config": "needle",
    "a.py": "\ufeffneedle one\r\nhay\r\nNeedle two\r\n",
    "build/out.py": "needle",
    "image.png": "\0needle",
    "private/key.txt": "needle",
    "src/.gitignore": "!kept.log\n",
    "src/b.ts": "hay\nneedle",
    "src/deep/c.py": "hay",
    "src/deep/run.log": "needle",
    "src/kept.log": "needle",
}


@pytest.fixture
def workspace(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "to-key.txt").symlink_to("private/key.txt")
    (tmp_path / "to-private").symlink_to("private")
    (tmp_path / "hidden-link.py").symlink_to("a.py")
    (tmp_path / "src/loop").symlink_to("..")
    os.mkfifo(tmp_path / "pipe.py")
    hidden = {tmp_path / "private/key.txt", tmp_path / "hidden-link.py"}
    return Workspace(tmp_path, hides=hidden.__contains__)


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        (Glob("*.py"), "a.py"),
        (Glob("**/*.py"), "a.py src/deep/c.py"),
        (Glob("./src/**/*.{py,ts}"), "src/b.ts src/deep/c.py"),
        (Glob("{src,none}/*/[a-c].p?"), "src/deep/c.py"),
        (Glob("**", "src/deep"), "src/deep/c.py src/deep/run.log"),
        (Glob("build/*.py"), "build/out.py"),
        (Glob("none/*"), "No file matches."),
    ],
)
def test_glob_lists_the_regular_files_that_match(workspace, arguments, found):
    assert glob(arguments, workspace).text.replace("\n", " ") == found


def test_glob_takes_an_absolute_pattern(workspace):
    assert glob(Glob(f"{workspace.directory}/src/*.ts"), workspace).text == "src/b.ts"


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        (Grep("needle"), "a.py|src/b.ts|src/kept.log"),
        (Grep("needle", "src"), "src/b.ts|src/kept.log"),
        (Grep("needle", "build"), "build/out.py"),
        (Grep("needle", glob="*.{ts,py}"), "a.py|src/b.ts"),
        (Grep("needle", glob="!*.ts"), "a.py|src/kept.log"),
        (Grep("(?i)^needle \\w+$", output_mode="content"), "a.py:1:needle one|a.py:3:Needle two"),
        (Grep("eedle", "a.py", output_mode="count"), "a.py:2"),
        (Grep("hay\\sneedle"), "No line matches."),
    ],
)
def test_grep_searches_the_text_files_that_git_does_not_ignore(workspace, arguments, found):
    assert grep(arguments, workspace).text.replace("\n", "|") == found


@pytest.mark.parametrize(
    "path", ["private", "private/key.txt", "to-key.txt", "to-private", "src/../private", "hidden-link.py"]
)
def test_a_hidden_file_is_found_by_no_route(workspace, path):
    assert grep(Grep("needle", path), workspace).text == "No line matches."
    assert glob(Glob(f"{path}/*"), workspace).text == glob(Glob(path), workspace).text == "No file matches."
    assert "No line" not in grep(Grep("needle", path), Workspace(workspace.directory)).text


def test_line_numbers_hold_deep_in_a_large_file(workspace):
    (workspace.directory / "large").write_text("some hay\r\n" * 300_000 + "pin\n")
    assert grep(Grep("pin", "large", output_mode="content"), workspace).text == "large:300001:pin"


def test_output_that_was_cut_says_so(workspace, monkeypatch):
    assert grep(Grep("needle", head_limit=1), workspace).text.startswith("a.py\n[Output cut after 1 lines.")
    assert "cut" not in grep(Grep("needle", head_limit=3), workspace).text
    monkeypatch.setattr(listing, "SECONDS", 0)
    assert glob(Glob("**"), workspace).text.startswith("[Output cut after 0 s.")


@pytest.mark.timeout(10)
def test_no_pattern_hangs_the_process(workspace):
    (workspace.directory / ("a" * 200)).write_text("a" * 5000 + "!")
    assert grep(Grep("^(a+)+$"), workspace).text == "No line matches."
    assert grep(Grep("((a{1000}){1000}){1000}"), workspace).is_error
    assert "missing )" in grep(Grep("print("), workspace).text
    assert glob(Glob("**/" * 40 + "*a" * 40 + "b"), workspace).text == "No file matches."
    assert glob(Glob("{1..999999999}"), workspace).is_error


def test_a_file_name_that_is_not_utf8_gives_a_storable_result(workspace):
    (workspace.directory / os.fsdecode(b"caf\xe9.md")).write_text("pin")
    assert grep(Grep("pin"), workspace).text == "caf\ufffd.md"
