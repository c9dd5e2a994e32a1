"""What marks a database as a journal, and the version of the format that this Jalon writes."""

from typing import Final

APPLICATION_ID: Final = int.from_bytes(b"JALN")
# The number of migrations that each store's schema has.
FORMAT_VERSION: Final = 1
