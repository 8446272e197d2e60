"""Fake captures of the models that NeuSight measured, estimated on each GPU, beside its own predictions."""

import csv
import json
from collections import defaultdict
from functools import cache
from statistics import mean

import torch
import transformers

from torchtwin.estimator import Settings, estimate_on_gpu, for_cuda
from torchtwin.hardware.gpus.files import load_target
from torchtwin.recorder.fake.in_process import record_rank


def model_of(config, training):
    """As the data set describes them: BERT classifies in inference, and is pre-trained in training."""
    if config.model_type != "bert":
        kind = transformers.AutoModelForCausalLM
    elif training:
        kind = transformers.AutoModelForPreTraining
    else:
        kind = transformers.AutoModelForSequenceClassification
    with torch.device("cuda"):
        return kind.from_config(config, attn_implementation="eager").train(training)


@cache
def twin_of(config_file, training, batch, seq):
    def build():
        config = transformers.AutoConfig.for_model(**json.loads(config_file.read_text()), use_cache=False)
        model = model_of(config, training)
        tokens = torch.randint(0, config.vocab_size, (batch, seq), device="cuda")
        labels = {"labels": tokens}
        if config.model_type == "bert":
            labels["next_sentence_label"] = tokens[:, 0] % 2

        def train():
            model.zero_grad()
            model(tokens, **labels).loss.backward()

        return train if training else torch.no_grad()(lambda: model(tokens))

    twin = record_rank(build, skip=0)
    return for_cuda(twin, twin.rank().typical_step)


def errors(data):
    """For each GPU, our error and NeuSight's on each run, in percent."""
    found = defaultdict(list)
    with (data / "gpu/runs_fp32.csv").open() as file:
        for row in csv.DictReader(file):
            shape = row["mode"] == "training", int(row["batch"]), int(row["seq"])
            twin = twin_of(data / "gpu" / row["model_config"], *shape)
            ours = estimate_on_gpu(twin, load_target(row["gpu"]), Settings()).step_ms
            measured, theirs = float(row["latency_ms"]), float(row["neusight_predicted_ms"])
            found[row["gpu"]].append((100 * (ours / measured - 1), 100 * (theirs / measured - 1)))
    return found


def main(data):
    found = errors(data)
    found["All"] = [pair for pairs in found.values() for pair in pairs]
    print("| GPU | Runs | Mean absolute error | Mean error | NeuSight |\n|---|--:|--:|--:|--:|")
    for gpu, pairs in found.items():
        ours, theirs = (mean(abs(pair[side]) for pair in pairs) for side in (0, 1))
        print(f"| {gpu} | {len(pairs)} | {ours:.1f}% | {mean(p[0] for p in pairs):+.1f}% | {theirs:.1f}% |")
