"""Running a user's command unchanged with a hook of ours inside it, and finding its steps."""
