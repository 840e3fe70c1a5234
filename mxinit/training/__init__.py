"""Train a replica: the task, its loss and batches, the user's step, and the baseline."""
