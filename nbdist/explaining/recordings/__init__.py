"""The folders that `nbdist record` writes."""
