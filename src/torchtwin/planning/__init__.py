"""Pricing the reference strategies on a cluster, and searching their layouts."""
