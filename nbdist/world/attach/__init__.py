"""Ranks that another launcher starts, on any machine."""
