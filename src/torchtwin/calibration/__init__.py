"""Measuring a device or a network, and fitting its description to the measurements."""
