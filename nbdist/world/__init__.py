"""Code that runs beside the user: starting, driving and supervising ranks."""
