"""The decoder: one fast model for every family in `families`."""
