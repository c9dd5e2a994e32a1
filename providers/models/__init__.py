"""Language models: what is said to them, and the two ways to get a reply."""
