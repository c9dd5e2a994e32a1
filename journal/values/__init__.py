"""Storing Python values so that they come back unchanged. Start at codec.py, which the other modules serve."""
