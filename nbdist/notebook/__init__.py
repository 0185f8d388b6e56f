"""Magics, completion and kernel hooks."""
