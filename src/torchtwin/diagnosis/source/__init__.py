"""Reading a user's Python, and changing it without disturbing the rest."""
