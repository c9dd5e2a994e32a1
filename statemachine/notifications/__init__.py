"""Telling people and programs that a request is open."""
