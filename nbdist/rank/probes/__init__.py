"""Read-only looks at a rank, called through `World._probe`."""
