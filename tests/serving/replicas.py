"""Small models behind an engine."""

import torchtwin
from tests.planning.jobs import MODELS, saved
from torchtwin.estimator import Machine, Settings
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.nodes import usual_cluster
from torchtwin.planning.serving.engines import ENGINES, Host, Kernels
from torchtwin.planning.serving.layout import Layout
from torchtwin.planning.serving.loads import Lengths
from torchtwin.planning.serving.replica import Replica

LENGTHS = {"input_len": 500, "output_len": 50}


def replica(model="dense", engine="vllm", target="h100-sxm", settings=None, **given):
    layout = Layout(engine=ENGINES[engine], kernels=Kernels(), **given)
    machine = Machine(usual_cluster(target), catalog.gpu(target), settings or Settings())
    return Replica(MODELS.get(model, model), layout, Host(), machine, Lengths.around(500, 50, None, None, 0))


def served(folder, config="dense", target="h100-sxm", **flags):
    return torchtwin.serving(
        saved(folder, config), target, **({} if "arrivals" in flags else LENGTHS) | flags
    )


def one(folder, config="dense", **flags):
    (row,) = served(folder, config, **{"tp": 1} | flags).layouts
    return row
