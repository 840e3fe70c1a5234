"""Better initializations for a model: `suggest` and `calibrate`."""
