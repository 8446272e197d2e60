"""Small models, and layouts of them."""

from torchtwin.estimator import Machine, gpu_of
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.planning.choices import Choices
from torchtwin.planning.pricing import Pricer
from torchtwin.planning.trainers import TRAINERS


def layout(model, trainer="megatron", **given):
    return Choices(model, given | {"trainer": TRAINERS[trainer]}, 1, 8).layout()


def pricer(model, gpus=1, cluster="dgx-h100"):
    described = load_cluster(cluster)
    return Pricer(model, Machine(described, gpu_of(described, None)), gpus)
