"""What a replay needs while it runs. It imports only torch, so that a generated benchmark can carry a copy."""
