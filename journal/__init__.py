"""The append-only record of every run: entries, their values, their chain and their store."""
