"""What the outside world has seen, in files that no power cut touches."""

from pathlib import Path

HERE = Path(__file__).parent


def note(file, line):
    with open(HERE / file, "a") as opened:
        opened.write(f"{line}\n")


def noted(file):
    return (HERE / file).read_text().splitlines()
