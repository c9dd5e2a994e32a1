"""What a person has said about a file, where it could be read in more than one way."""

from datetime import date, datetime

from msgspec import Struct

from jalon.specs.text import InvalidFile


class Options(Struct, frozen=True, omit_defaults=True):
    """A pass stores these, so the fields keep their names. `columns` has a header for an argument's name."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    columns: dict[str, str] = {}
    table: str | None = None
    sql: str | None = None
    no_totals: bool = False
    # As the first release read names: `Mass (g)` is then not `mass_g`.
    keeps_punctuation: bool = False

    def __post_init__(self) -> None:
        pairs = self.columns.items() if isinstance(self.columns, dict) else [(None, None)]
        if not all(isinstance(text, str) and text for pair in pairs for text in pair):
            raise InvalidFile(f'columns has a header for each argument, as in {{"id": "No."}}, not {self.columns!r}.')
        for name in ("encoding", "delimiter", "date_format", "table", "sql"):
            if not isinstance(getattr(self, name), str | None):
                raise InvalidFile(f"{name} is text, not {getattr(self, name)!r:.80}.")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InvalidFile(f"--delimiter is one character, such as ';', or the word tab, not {self.delimiter!r}.")
        if self.decimal not in (None, ".", ","):
            raise InvalidFile(f"--decimal is the mark before a fraction, '.' or ',', not {self.decimal!r}.")
        if self.date_format is not None and not _holds_a_date(self.date_format):
            raise InvalidFile(f"--date-format needs a day, a month and a year, as in %d/%m/%y: {self.date_format!r}")
        if self.table is not None and self.sql is not None:
            raise InvalidFile("--table and --sql each say which rows to read. Give one of them.")

    @property
    def separator(self) -> str | None:
        return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter


def _holds_a_date(format: str) -> bool:
    example = datetime.fromisoformat("2024-11-23T10:00:00Z")
    try:
        return datetime.strptime(example.strftime(format), format).date() == date(2024, 11, 23)
    except Exception:  # A directive that is given twice raises `re.error`.
        return False
