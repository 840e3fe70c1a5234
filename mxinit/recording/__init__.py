"""Statistics of each layer, from one pass of a replica."""
