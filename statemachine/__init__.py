"""The engine, and what runs on it."""
