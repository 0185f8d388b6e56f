"""Choosing devices, and starting ranks on this machine."""
