"""`nbdist doctor`: the main job and each kind of recovery, tried in a real kernel on this machine."""
