"""Reading and writing runs, with the same SQL on SQLite and PostgreSQL."""
