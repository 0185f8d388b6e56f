"""The gate: a collective reaches the backend only after its members have agreed on it."""
