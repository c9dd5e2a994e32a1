"""What a line of bash would run and open, found without running it."""
