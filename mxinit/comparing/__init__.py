"""Race starts and rates by training them."""
