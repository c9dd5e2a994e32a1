"""What users write, read into checked structs."""
