"""Manifolds and block-diagonal rotations, implemented in plain PyTorch."""
