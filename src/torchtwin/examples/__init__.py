"""Ordinary PyTorch scripts to try torchtwin on. They know nothing of it."""
