"""Running a user's command unchanged with a hook of ours inside it, and finding its steps."""

DEFAULT_SKIP = 2
"""Warm-up steps. The first allocates optimizer state and the second lets DDP rebuild its buckets."""
