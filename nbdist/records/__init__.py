"""Frozen dataclasses that cross processes. Standard library only."""
