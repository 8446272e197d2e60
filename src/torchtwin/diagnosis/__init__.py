"""Finding slow patterns in a script, pricing them, and rewriting them with proof."""
