"""Many runs in one process: creating, claiming, dispatching and controlling them."""
