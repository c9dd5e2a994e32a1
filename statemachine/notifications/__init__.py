"""Telling people and programs that a request is open, or that a run has ended."""
