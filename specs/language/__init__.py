"""The `.tb` language: its grammar, its checker, its compiled form and its values."""
