"""The outside world: models, tools and secrets."""
