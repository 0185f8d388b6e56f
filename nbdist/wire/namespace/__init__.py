"""What crosses from the kernel to a rank: names, values and process-wide settings."""
