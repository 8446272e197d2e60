"""Keeping credentials and personal paths out of the files that we write. See docs/hand-out.md."""
