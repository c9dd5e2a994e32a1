"""One run in memory: its scopes, the tasks that run them, and the calls that they await."""
