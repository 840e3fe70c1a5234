"""Why a model does not learn."""
