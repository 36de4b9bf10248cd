"""1-vs-all training: batches, the objective, optimization steps and checkpoints."""
