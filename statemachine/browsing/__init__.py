"""What the dashboard asks of a journal. None of it runs a run's code."""
