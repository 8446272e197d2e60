"""Keeping credentials and personal paths out of the files that we write. See docs/share.md."""
