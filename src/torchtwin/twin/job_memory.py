"""What a capture saw of a job's memory beyond its recorded step."""

from msgspec import Struct

FOLLOW_THE_BATCH = ("evaluation", "prefill", "larger_batch", "full_length")
"""The causes of a peak that grows with the batch."""


class JobMemory(Struct, frozen=True, omit_defaults=True):
    """Of one rank's tensors on its GPU; or, in a capture on a CPU, of those that would be there."""

    steps_watched: int = 0
    untouched_bytes: int = 0
    """Alive during the recorded step, which uses none of them."""
    host_bytes: int = 0
    """Data that a step on a CPU takes its batches from, and that would stay on the host."""
    peak_bytes: int = 0
    """Of everything at the fullest other moment, seen or certain to come. 0 if that is no fuller than the step."""
    peak_cause: str = ""
    """What that moment is: a key of `results.estimate.PEAK_CAUSES`."""
    peak_scale: float = 1.0
    """How many times as large the model's input is then."""
    peak_length: int = 0
    """Of the sequence then, in a generation. A target's attention may hold more than the recorded one did."""
    batch_peak_bytes: int = 0
    """Of the fullest moment that grows with the batch, though the setup be fuller, or the step nearly as full."""
    growth_bytes: int = 0
    """For each step, where memory was still growing and it is not certain where that ends."""
    most_bytes: int | None = None
    """What that growth comes to if it goes on to the end of the script's loops. None if they have no known end."""
    missed_evaluation: bool = False
    """The script has code for an evaluation or the like, which did not run while it was watched."""
    input_shapes: tuple[tuple[int, ...], ...] = ()
    """Of the tensors that the recorded step called its models with."""
    process_bytes: int = 0
    """The process's highest resident size before any recording. 0 on a CPU, where it holds the model too."""
    host_tensor_bytes: int = 0
    """The peak of the host's tensors that the fake device gave no memory."""
    workers_bytes: int = 0
    """What its child processes do not share with it."""
