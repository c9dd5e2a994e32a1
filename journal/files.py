"""Names for the files that are made from a journal or kept beside it."""

from hashlib import sha256
from pathlib import Path
from typing import Final
from urllib.parse import quote

_MAX_STEM_CHARACTERS: Final = 200


def file_name(text: str, suffix: str) -> str:
    """Turn any text into a safe file name. Different texts give different names."""
    stem = quote(text, safe="", errors="backslashreplace")
    if len(stem) > _MAX_STEM_CHARACTERS:
        stem = f"{stem[:_MAX_STEM_CHARACTERS]}+{sha256(stem.encode()).hexdigest()[:16]}"
    return stem + suffix


def log_file(journal: Path, run_id: str) -> Path:
    """Return the file that receives a detached run's output."""
    return Path(f"{journal}.logs") / file_name(run_id, ".log")
