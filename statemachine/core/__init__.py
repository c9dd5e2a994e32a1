"""The one engine under every kind of run."""
