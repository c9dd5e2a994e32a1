"""Reading a file that a user wrote."""

from pathlib import Path

from jalon.specs.errors import InvalidFile

MAX_FILE_BYTES = 1_000_000


def read_text(path: Path) -> str:
    """Its text, with any byte-order mark dropped and `\\n` for every line end."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InvalidFile(f"{path} is not a file. Give the path of one.")
        if size > MAX_FILE_BYTES:
            raise InvalidFile(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Shorten it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidFile(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None
    except UnicodeDecodeError:
        raise InvalidFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
