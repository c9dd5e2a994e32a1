"""Schedules. Each is a parked run that starts the others, so a worker fires it as it wakes any run."""
