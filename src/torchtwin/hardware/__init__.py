"""Descriptions of GPUs and clusters, and what communication costs on them. Never imports torch."""
