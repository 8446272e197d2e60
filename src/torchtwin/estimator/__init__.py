"""Time, power and memory of a twin on a device that is not here. Never imports torch."""
