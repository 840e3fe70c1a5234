"""Better starts for a model: `suggest` and `calibrate`."""
