"""Fitting the constants of the models to measurements."""
