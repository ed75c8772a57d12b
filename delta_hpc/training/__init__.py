"""The training loop, its schedule, the shares of ranks, and checkpoints."""
