"""What one rank does for one micro-batch in each piece of a model: its embedding, a layer, or its head."""
