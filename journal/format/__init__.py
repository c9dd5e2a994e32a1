"""What a journal stores: its entries and their hash chain. Released formats never change."""
