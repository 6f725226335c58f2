"""Running the solvers from the host: choosing a plan, splitting batches, warm starts, checkpoints."""
