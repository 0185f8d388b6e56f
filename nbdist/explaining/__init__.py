"""The files of a job that hung or died, turned into a report. Needs neither torch nor ranks."""
