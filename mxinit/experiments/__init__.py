"""Four experiments on why initialization matters."""
