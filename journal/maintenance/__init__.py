"""Verifying, reindexing, pruning and copying a journal."""
