"""What the codec needs for the values that msgspec alone would refuse or change."""
