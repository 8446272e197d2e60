"""Summarising a fleet of jobs, and picking those that represent it. Never imports torch."""
