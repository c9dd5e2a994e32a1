"""Translating the journal's queries from SQLite's dialect to PostgreSQL's."""

import functools
import re
from typing import Final

_REWRITES: Final = {
    # A cast to bytea would not do, since it reads backslashes as escapes.
    r"CAST\(body AS BLOB\)": "convert_to(body, 'UTF8')",
    r"CAST\((hash|head) AS BLOB\)": r"\1",
    r" INDEXED BY \w+": "",
    r"\binstr\(": "strpos(",
    r"IN \(SELECT value FROM json_each\((\?|:\w+)\)\)": (
        r"= ANY(ARRAY(SELECT json_array_elements_text(CAST(\1 AS json))))"
    ),
}
_PARAMETER: Final = re.compile(r"'[^']*'|::|\?|:(\w+)")


@functools.lru_cache(maxsize=512)
def translate(sql: str) -> str:
    for ours, theirs in _REWRITES.items():
        sql = re.sub(ours, theirs, sql)
    return _PARAMETER.sub(_placeholder, sql.replace("%", "%%"))


def _placeholder(found: re.Match[str]) -> str:
    return f"%({found[1]})s" if found[1] else "%s" if found[0] == "?" else found[0]
