"""A model behind a serving engine: its batches as twins, the scheduler, and the search. Never imports torch."""
