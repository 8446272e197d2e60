"""Record one step of a PyTorch job as a twin, and put the twin to work."""

__version__ = "0.1.0"
