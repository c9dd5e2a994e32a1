"""Jalon: durable workflows and agents."""
