"""The tutorial, followed from its own blocks: each command prints what the page shows, and each refund is paid once."""

import re
import shlex
import tempfile
from pathlib import Path

from support.project import KILLED

PAGE = (Path(__file__).resolve().parents[2] / "docs/tutorial.md").read_text()
KEY = r"\b[0-9a-f]{32}\b"
VARYING = {
    r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d": "TIME",
    r"\b[\d.]+ m?s\b": "DURATION",
    r"process \d+": "process PID",
    r"of [1-9]\d+ points": "of N points",
    r"(?<=Traceback \(most recent call last\):\n)(  .*\n)+": "",
    # Progress names a step that is under way only if it happens to look then.
    r"(?m)^TIME refund: \w+ started\n": "",
}


def without_what_varies(transcript):
    for pattern, name in VARYING.items():
        transcript = re.sub(pattern, name, transcript)
    # Numbered, so that a doubt's key must still be the one in the bank's file.
    keys = list(dict.fromkeys(re.findall(KEY, transcript)))
    return re.sub(KEY, lambda key: f"KEY{keys.index(key[0])}", transcript)


def save(folder, block):
    """Write a file, or edit one, as the block's first line says."""
    instruction, code = block.split("\n", 1)
    if not (edit := re.fullmatch(r"# In (\S+), (add this below|replace) (\w+):", instruction)):
        (folder / instruction.removeprefix("# ")).write_text(block)
        return
    name, verb, function = edit.groups()
    source = (folder / name).read_text()
    [old] = re.findall(rf"^@.*\n(?:async )?def {function}\(.*\n(?: .*\n)+", source, re.MULTILINE)
    (folder / name).write_text(source.replace(old, code if verb == "replace" else f"{old}\n\n{code}"))


def type_in(project, line):
    """The exit code, and what a shell would show."""
    words = shlex.split(line)
    env = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
    program, *arguments = words
    if program == "cat":
        return 0, (project.folder / arguments[0]).read_text()
    run = {"jalon": project.jalon, "python": project.python}[program]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as screen:
        code = run(*arguments, env=env, code=None, stdout=screen, stderr=screen).returncode
        screen.seek(0)
        return code, screen.read() + ("Killed\n" if code == KILLED else "")


def test_the_tutorial_prints_what_it_shows_and_pays_each_refund_once(project):
    shown, printed, codes = "", "", []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "python":
            save(project.folder, block)
        elif language == "console":
            shown += block
            for line in re.findall(r"^\$ (.*)", block, re.MULTILINE):
                code, output = type_in(project, line)
                printed += f"$ {line}\n{output}"
                codes.append(code)
    assert without_what_varies(printed) == without_what_varies(shown)
    # Two kills, a doubt, two parked approvals, a divergence and a failed sweep.
    assert [code for code in codes if code] == [KILLED, 3, KILLED, 3, 3, 1, 1]
    payments = [line.split()[:2] for line in (project.folder / "payments.txt").read_text().splitlines()]
    assert payments == [[order, "120"] for order in ("A1", "A2", "A3", "A4", "A5")]
