"""Turning the ops that were recorded into those that a GPU would run."""
