"""The long-lived process that takes up whatever is ready."""
