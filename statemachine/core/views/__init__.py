"""Read models: runs, their children and their events, as users see them."""
