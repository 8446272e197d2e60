"""Loading pretrained models without their weights: from the headers of checkpoints, or from a config alone."""
