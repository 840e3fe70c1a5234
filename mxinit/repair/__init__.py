"""Better starts for a model."""
