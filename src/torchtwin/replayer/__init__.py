"""Turning a twin into straight-line Python, and running that or writing it out as a benchmark."""
