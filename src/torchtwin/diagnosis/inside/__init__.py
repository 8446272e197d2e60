"""What runs inside the user's script during a trial."""
