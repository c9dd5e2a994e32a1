"""Helpers that every layer needs. They import nothing else of Jalon's."""
