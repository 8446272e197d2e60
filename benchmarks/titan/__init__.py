"""torchtitan's published runs."""
