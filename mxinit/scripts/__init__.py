"""Run the user's training script: for real, or as an isolated trial."""
