"""Workers, which run whatever is ready, and the pool that gives each project's code a process of its own."""
