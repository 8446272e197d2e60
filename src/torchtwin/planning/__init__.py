"""A model's description and a layout, to a twin and its price; and the search over layouts. Never imports torch.

`passes` writes what one rank does for each piece of the model. `stages` puts those in a schedule's order, with what
`replicas` add. `probe` and `timing` simulate that, `memory` sizes it, and `recipes` spell a layout for a trainer.
"""
