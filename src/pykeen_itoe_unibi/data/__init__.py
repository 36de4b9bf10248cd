"""Datasets: benchmarks, synthetic graphs, and readers for triple files."""

# Imported first, so that PyKEEN never loads our dataset entry points from a partially initialized module.
import pykeen.datasets  # noqa: F401
