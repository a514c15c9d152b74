"""A check of isolation by histories of appends to lists, in the manner of Elle."""
