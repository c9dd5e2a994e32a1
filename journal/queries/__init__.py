"""The queries that workers, batches, schedules and the dashboard make across runs."""
