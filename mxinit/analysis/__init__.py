"""Look at a model on data, and repair its initialization."""
