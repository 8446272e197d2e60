"""Scripts with slow patterns, and what `fix` wins back on them."""
