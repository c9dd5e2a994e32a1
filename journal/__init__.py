"""The append-only history of every run: its entries, the values in them, their hash chain and their storage."""
