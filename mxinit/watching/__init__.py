"""The user's own training loop: observing it, and running a script."""
