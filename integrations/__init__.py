"""Adapters for other libraries. Each needs its own extra, and uses only Jalon's public names."""
