"""The journal on a PostgreSQL server, for many machines."""
