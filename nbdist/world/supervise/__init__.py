"""Watching a request on the ranks: deciding that it has failed, stopping it and recovering."""
