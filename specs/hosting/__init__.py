"""What the host gives a `.tb` program: its manifest, secrets, resource bindings and limits."""
