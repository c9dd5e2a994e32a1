"""What a workflow can await: steps, child workflows, groups, requests, signals and timers."""
