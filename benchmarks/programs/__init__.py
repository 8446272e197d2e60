"""Fake captures of the programs that people run, held to counts by hand."""
