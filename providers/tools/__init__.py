"""The built-in tools. Each takes its arguments and a workspace, and gives a failure as a result."""
