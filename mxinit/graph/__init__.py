"""The graph of a model: its layers, products and activations, and what each does."""
