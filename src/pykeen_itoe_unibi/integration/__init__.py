"""Adapters to PyKEEN: registration, the training loop, the evaluator and hyperparameter search."""
