"""The table of stages, and the runner that plans, performs and commits them."""
