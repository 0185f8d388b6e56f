"""What both ends of a kernel-to-rank connection use: framing, pickling and cell sources."""
