"""Agents written in Markdown, as workflows on the core."""
