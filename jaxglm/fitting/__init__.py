"""Running the solvers from the host: plans, batches, warm starts, checkpoints."""
