"""Batches: a run for each row of a file, and a run for each pass over it."""
