"""Where a journal is: a name to show, an address to connect to, and a place for its files on this machine."""

import dataclasses
import os
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final
from urllib.parse import quote, unquote

from jalon.journal.errors import InvalidJournal

DB_VARIABLE: Final = "JALON_DB"

# URLs are split as libpq does it. Unlike urllib, it allows several hosts, and a `#` or `?` in a password.
_URL: Final = re.compile(
    r"(?P<scheme>postgres(?:ql)?://)(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?(?P<place>[^?@]*)(?:\?(?P<query>[^@]*))?"
)
_SECRET_PARAMETER: Final = re.compile(r"password|secret|_key$", re.IGNORECASE)
_NOT_A_PATH: Final = re.compile(r"://|^postgres(ql)?:|\b(password|dbname)\s*=|^:memory:$", re.IGNORECASE)

_servers: set["Location"] = set()
_MAX_STEM_CHARACTERS: Final = 200


@dataclasses.dataclass(frozen=True)
class Location:
    """A journal's address. `str` gives its name, which has no password. Its local files are named after `path`."""

    name: str
    path: Path
    url: str = dataclasses.field(default="", repr=False)
    passwords: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def environment(self) -> dict[str, str]:
        """The variables that a child process needs. A password can't go on the command line, which anyone can read."""
        return {DB_VARIABLE: self.url} if self.passwords else {}

    def redact(self, text: str) -> str:
        for password in self.passwords:
            text = text.replace(password, "[redacted]")
        return text


Address = str | os.PathLike[str] | Location


def locate(db: Address | None = None) -> Location:
    """Return the location that `db` names. It defaults to $JALON_DB, and then to the journal in $JALON_HOME."""
    if isinstance(db, Location):
        return db
    text = os.fspath(db or os.environ.get(DB_VARIABLE) or _home() / "journal.db")
    if not _NOT_A_PATH.search(text):
        # The path is resolved, so that every name of one file leads to the same locks.
        path = Path(os.path.expanduser(text)).resolve()
        return Location(str(path), path)
    server, default = _on_server(text), _default_server()
    # A name that was printed or passed to a child has no password, so the password is taken from $JALON_DB.
    location = default if default and default.name == server.url else server
    _servers.add(location)
    return location


def journal_secrets() -> tuple[list[str], list[str]]:
    """Return the texts, and the names of the variables, that would let another program into a journal's server."""
    servers = [*_servers, *filter(None, [_default_server()])]
    texts = [text for server in servers if server.passwords for text in (server.url, *server.passwords)]
    return texts, ["PGPASSWORD"] if servers else []


def _home() -> Path:
    return Path(os.path.expanduser(os.environ.get("JALON_HOME") or "~/.jalon"))


def _default_server() -> Location | None:
    with suppress(InvalidJournal):
        return _on_server(os.environ.get(DB_VARIABLE, ""))
    return None


def _on_server(text: str) -> Location:
    url = _URL.fullmatch(text := text.strip())
    if not url or not text.isprintable():
        # The text is not repeated: it may hold a password.
        raise InvalidJournal(
            "A journal is a file's path, or a URL like postgresql://user:password@host:5432/database. "
            "In a URL's user, password or parameters, write @ as %40, / as %2F and % as %25."
        )
    shown, secrets = [], [url["password"]]
    for parameter in filter(None, (url["query"] or "").split("&")):
        key, _, value = parameter.partition("=")
        secrets.append(value) if _SECRET_PARAMETER.search(unquote(key)) else shown.append(parameter)
    user = f"{url['user']}@" if url["user"] else ""
    name = f"{url['scheme']}{user}{url['place']}{'?' if shown else ''}{'&'.join(shown)}"
    passwords = {form for secret in secrets if secret for form in (secret, unquote(secret))}
    path = (_home() / f"postgres-{sha256(name.encode()).hexdigest()[:12]}").resolve()
    return Location(name, path, text, tuple(sorted(passwords, key=len, reverse=True)))


def file_name(text: str, suffix: str) -> str:
    """Turn any text into a safe file name. Different texts give different names."""
    stem = quote(text, safe="", errors="backslashreplace")
    if len(stem) > _MAX_STEM_CHARACTERS:
        stem = f"{stem[:_MAX_STEM_CHARACTERS]}+{sha256(stem.encode()).hexdigest()[:16]}"
    return stem + suffix


def log_file(journal: Path, run_id: str) -> Path:
    """Return the file that receives a detached run's output."""
    return Path(f"{journal}.logs") / file_name(run_id, ".log")
