"""How close replays come to ordinary scripts."""
