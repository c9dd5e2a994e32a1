"""A run's state, computed from its entries. Nothing here does I/O or uses asyncio."""
