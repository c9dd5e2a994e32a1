"""The journal in a file, for one machine."""
