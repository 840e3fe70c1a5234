"""The initializers, a file for each family, and their text format."""
