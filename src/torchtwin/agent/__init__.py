"""Running a user's command unchanged: one hook, one channel, one step finder and one private view of the files.

Job (in torchtwin) ── keeper ── the command ── sitecustomize ── start ── a feature's Plugin ── StepFinder
"""

DEFAULT_SKIP = 2
"""Warm-up steps. The first allocates optimizer state and the second lets DDP rebuild its buckets."""

ON_OPTIMIZER = "optimizer"
"""As a `step_on`."""
