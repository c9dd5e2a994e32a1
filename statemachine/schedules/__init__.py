"""Schedules. Each is itself a run, which sleeps until its next time and then creates a run for a worker to take."""
