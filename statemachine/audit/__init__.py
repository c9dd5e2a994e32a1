"""Looking into what runs recorded, and keeping it."""
