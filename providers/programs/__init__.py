"""The outside world of `.tb` programs: decision providers, tool handlers and their secrets."""
