"""An order service that runs its workflow in its own processes. `make demo-service` starts it."""
