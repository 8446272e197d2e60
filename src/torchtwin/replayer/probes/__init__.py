"""Measuring a running step, in the same way for a user's script and for its replay."""
