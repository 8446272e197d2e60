"""What a plan takes for granted, and its reader should know."""

from torchtwin.errors import Notice
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.models import Attention, LatentAttention, Mixer, Model
from torchtwin.planning.layout import Layout


def caveats(model: Model, gpu: Gpu, layout: Layout) -> list[Notice]:
    texts = {}
    if gpu.time.basis == "spec sheet":
        texts["spec-sheet"] = f"No measurement of {gpu.name} is at hand: its times come from its spec sheet."
    if lacking := layout.beyond_trainer():
        texts["beyond-trainer"] = (
            f"{layout.trainer.name} cannot run {', '.join(lacking)}. That is priced with its kernels, and has no "
            "settings."
        )
    if model.quantization and not layout.lora:
        texts["dequantized"] = (
            f"The checkpoint is in {model.quantization.format}, which cannot be trained. The plan is for its weights "
            f"in {layout.wide_dtype}. With --lora, they stay as they are."
        )
    if model.experts:
        texts["balanced-routing"] = (
            "Every expert is taken to get as many tokens. Uneven routing costs time and memory on the busiest rank."
        )
    if not all(map(_is_measured, model.mixers)):
        texts["unmeasured-kernels"] = (
            "No measurement stands behind the kernels of this model's recurrent or sparse attention. They are priced "
            "by their products, with their authors' packages installed, and the error band leaves them out."
        )
    return [*model.notes, *(Notice(code, text) for code, text in texts.items())]


def _is_measured(mixer: Mixer) -> bool:
    return isinstance(mixer, Attention) or (isinstance(mixer, LatentAttention) and not mixer.indexer)
