"""What is known of each operator: its family, its geometry and its work. Never imports torch."""
