"""Training checkpoints, which cannot run, and the commands that export them."""
