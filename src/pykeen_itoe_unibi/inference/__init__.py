"""Prediction, discovery, explanation, metrics and export, by label."""
