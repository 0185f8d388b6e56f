"""Pure functions: records in, findings out."""
