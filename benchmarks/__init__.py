"""nbdist's cost beside the alternatives. `make bench` runs all; `python -m benchmarks NAME...` runs some."""
