import os
import signal
import stat
import subprocess
import sys
from codecs import BOM_UTF8
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import msgspec
import pytest

from jalon.providers.redaction import Secrets
from jalon.providers.tools.catalog import BUILT_IN, check_arguments, define
from jalon.providers.tools.changes import Change
from jalon.providers.tools.edit import Edit, apply_edit, check_edit, plan_edit
from jalon.providers.tools.read import Read, read
from jalon.providers.tools.results import OUTPUT_CHARS, ToolResult
from jalon.providers.tools.search import Grep, grep
from jalon.providers.tools.workspace import Workspace
from jalon.providers.tools.write import Write, write

KEY = "sk-0123456789"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path, secrets=Secrets([KEY]))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "f"


def edit(arguments, workspace):
    plan = plan_edit(arguments, workspace)
    return plan if isinstance(plan, ToolResult) else apply_edit(arguments, plan, workspace)


def test_the_model_is_told_exactly_the_documented_parameters():
    described = {}
    for definition in map(define, BUILT_IN.values()):
        schema = definition.parameters
        jsonschema.Draft202012Validator.check_schema(schema)
        assert definition.description and all(p["description"] and p["type"] for p in schema["properties"].values())
        described[definition.name] = " ".join(p + "?" * (p not in schema["required"]) for p in schema["properties"])
    assert described == {
        "Read": "file_path offset? limit?",
        "Write": "file_path content",
        "Edit": "file_path old_string new_string replace_all?",
        "Glob": "pattern path?",
        "Grep": "pattern path? glob? output_mode? head_limit?",
        "Bash": "command timeout? description? run_in_background?",
    }


def test_arguments_are_understood_as_models_write_them_or_explained():
    assert check_arguments(Read, {"file_path": "f", "offset": "3", "limit": None}) == Read("f", 3)
    refusal = check_arguments(Read, {"path": "f"})
    assert refusal.is_error and "`path`" in refusal.text and "file_path, offset (optional)" in refusal.text


def test_read_numbers_lines_and_says_where_to_continue(workspace, file):
    file.write_bytes(BOM_UTF8 + b"one\r\ntwo\x0c\r\ncaf\xe9")
    assert read(Read("f", limit=3), workspace) == ToolResult("1\tone\n2\ttwo\x0c\n3\tcaf\ufffd")
    assert read(Read("f", 2, 1), workspace).text.endswith(
        "two\x0c\n[Output cut after 1 lines. Continue with offset=3.]"
    )
    assert read(Read("f", 4), workspace).is_error


def test_read_caps_long_lines_and_long_files_without_showing_half_a_secret(workspace, file):
    file.write_text("x" * 1990 + KEY + "y" * 5_000_000 + "\n" + ("z" * 99 + "\n") * 5000)
    text = read(Read("f"), workspace).text
    *lines, note = text.split("\n")
    assert len(text) <= OUTPUT_CHARS and "sk-" not in text
    assert lines[0].endswith("[Line cut.]") and lines[1].startswith("2\tz")
    assert f"offset={len(lines) + 1}" in note


@pytest.mark.parametrize("name", ["pipe", "folder", "loop", "nul\0", "binary/inside"])
def test_what_is_not_a_file_is_a_failure_and_not_a_hang(workspace, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "binary").write_bytes(b"a\0")
    assert read(Read(name), workspace).is_error
    assert write(Write(name, "text"), workspace).is_error
    assert edit(Edit(name, "a", "b"), workspace).is_error
    assert name == "folder" or grep(Grep("a", name), workspace).is_error


def test_devices_binary_files_and_huge_edits_are_refused(workspace, file):
    assert "device" in read(Read("/dev/zero"), workspace).text
    file.write_bytes(b"a\0")
    assert "binary" in read(Read("f"), workspace).text
    file.write_bytes(b"a" * 10_000)
    assert "over 16 MiB" in edit(Edit("f", "a", "b" * 10_000, replace_all=True), workspace).text
    os.truncate(file, 1 << 36)
    assert "over 16 MiB" in edit(Edit("f", "a", "b"), workspace).text


def test_write_keeps_the_link_the_mode_and_the_style_and_can_be_repeated(workspace, file, tmp_path):
    file.write_bytes(BOM_UTF8 + b"old\r\n")
    file.chmod(0o751)
    (tmp_path / "link").symlink_to("f")
    assert write(Write("link", "a\nb\n"), workspace) == write(Write("link", "a\nb\n"), workspace)
    assert file.read_bytes() == BOM_UTF8 + b"a\r\nb\r\n"
    assert stat.S_IMODE(file.stat().st_mode) == 0o751
    assert not write(Write("new/deep/g", "é\n"), workspace).is_error
    assert (tmp_path / "new/deep/g").read_bytes() == "é\n".encode()


def test_a_write_killed_half_way_leaves_the_old_file_and_its_retry_cleans_up(workspace, file, tmp_path):
    file.write_text("old")
    program = """
import os, pathlib
from jalon.providers.tools.write import Workspace, Write, write
os.fsync = lambda _: os.kill(os.getpid(), 9)
write(Write("f", "new"), Workspace(pathlib.Path.cwd()))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    assert file.read_text() == "old"
    write(Write("f", "new"), workspace)
    assert (os.listdir(tmp_path), file.read_text()) == (["f"], "new")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (BOM_UTF8 + b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", BOM_UTF8 + b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "b", "b\nc", b"a\r\nb\r\nc\r\n"),
        (b"a\r\nb\nc\nd\n", "c\n", "x\ny\n", b"a\r\nb\nx\ny\nd\n"),
        (b"caf\xe9 (a.*)\r\n", "(a.*)", "\\1", b"caf\xe9 \\1\r\n"),
    ],
)
def test_edit_changes_no_byte_but_those_asked(workspace, file, before, old, new, after):
    file.write_bytes(before)
    assert not edit(Edit("f", old, new), workspace).is_error
    assert file.read_bytes() == after


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("a", "b", "2 times"), ("z", "b", "not in f"), ("", "b", "empty"), ("-", "-", "nothing")],
)
def test_an_edit_that_is_unclear_fails_in_its_plan(workspace, file, old, new, cause):
    file.write_text("a-a")
    refusal = plan_edit(Edit("f", old, new), workspace)
    assert refusal.is_error and cause in refusal.text


def test_the_digest_tells_whether_an_edit_happened(workspace, file):
    file.write_text("a-a")
    arguments = Edit("f", "a", "aa", replace_all=True)
    plan = msgspec.json.decode(msgspec.json.encode(plan_edit(arguments, workspace)), type=Change)
    assert check_edit(arguments, plan, workspace) == "not_applied"
    assert apply_edit(arguments, plan, workspace) == plan.result == ToolResult("Replaced 2 occurrences in f.")
    assert check_edit(arguments, plan, workspace) == "applied"
    assert "has changed since" in apply_edit(arguments, plan, workspace).text
    assert file.read_text() == "aa-aa"
    file.write_text("a by someone else")
    assert check_edit(arguments, plan, workspace) == "unknown"
    file.unlink()
    assert check_edit(arguments, plan, workspace) == "unknown"


def test_of_edits_planned_together_none_is_silently_lost(workspace, file):
    file.write_text("abcdefgh")
    edits = [Edit("f", letter, letter.upper()) for letter in "abcdefgh"]
    plans = [plan_edit(arguments, workspace) for arguments in edits]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(apply_edit, edits, plans, [workspace] * 8))
    assert [not result.is_error for result in results] == [letter.isupper() for letter in file.read_text()]
