"""Configs as people have them: public ones, mistyped ones, and ones that are not understood."""

import json
import os

import pytest

from tests.planning.jobs import CONFIGS, saved
from torchtwin.api.plan import plan
from torchtwin.errors import TorchtwinError
from torchtwin.models import config_path, parse_model, read_model

ONE = {"gpus": 8, "batch": 8, "seq": 2048, "tp": 1, "pp": 1, "dp": 8, "micro_batch": 1, "shard": "full"}
# Billions, in all and for a token, from the models' cards.
PUBLISHED = {
    "DeepSeek-V3": (671, 37.5),
    "Qwen3-235B-A22B": (235, 22),
    "Mixtral-8x7B-v0.1": (46.7, 12.9),
    "Meta-Llama-3.1-405B": (405, 405),
    "Llama-4-Maverick-17B-128E-Instruct": (400, 17),
}


def test_public_configs_are_planned(data):
    refused, counts = [], {}
    for path in sorted((data / "model_configs").glob("*.json")):
        name = path.stem.partition("--")[2]
        try:
            result = plan(path, "dgx-h100", **ONE)
        except TorchtwinError as error:
            assert "capture --fake" in str(error)
            refused.append(name)
            continue
        assert 0 < result.layouts[0].model_flop_utilization < 0.75
        counts[name] = result.parameters / 1e9, result.active_parameters / 1e9
    assert refused == ["Phi-3-small-8k-instruct"]
    for name, published in PUBLISHED.items():
        assert counts[name] == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mixture_of_depths": 0.5}, "mixture_of_depths = 0.5.*capture --fake"),
        ({"layer_types": ["hyena"] * 8}, "hyena.*capture --fake"),
        ({"quantization_config": {"quant_method": "ternary"}}, "ternary.*capture --fake"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder.*capture --fake"),
        ({"num_hidden_layers": "many"}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "16 heads do not divide among 5"),
        ({"hidden_size": None}, "has no hidden_size"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(keys, message):
    with pytest.raises(TorchtwinError, match=message):
        parse_model(CONFIGS["dense"] | keys)


def test_the_structure_comes_from_the_keys_whatever_the_name():
    known, renamed = (
        parse_model(CONFIGS["latent"] | {"model_type": name}) for name in ("llama", "new_model")
    )
    assert known == renamed
    assert [note.code for note in renamed.notes] == ["unknown-family"]
    nested = parse_model(
        {"model_type": "seeing", "text_config": CONFIGS["dense"], "vision_config": {"depth": 2}}
    )
    assert nested == parse_model(CONFIGS["dense"])
    assert "Left out: vision_config" in nested.notes[0]


def test_a_config_as_people_save_it(tmp_path):
    config = {key: str(value) for key, value in CONFIGS["experts"].items()} | {"torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2).replace("\n", "\r\n"), "utf-16")
    assert read_model(config_path(tmp_path)) == parse_model(CONFIGS["experts"])


def test_a_quantized_checkpoint_stays_so_only_under_adapters(tmp_path):
    path = saved(tmp_path, CONFIGS["dense"] | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    trained, adapted = (plan(path, "dgx-h100", **ONE | {"shard": "none"}, lora=rank) for rank in (0, 8))
    assert [note.code for note in trained.warnings] == ["dequantized"]
    weights = [each.layouts[0].memory.parts.weights_bytes for each in (trained, adapted)]
    assert weights[1] < 0.5 * weights[0]


def test_a_name_on_the_hub_is_looked_up_in_its_cache(cli, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--model", "0" * 40
    for name, text in {
        "refs/main": commit,
        f"snapshots/{commit}/config.json": json.dumps(CONFIGS["dense"]),
    }.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    options = {
        "env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
        "cwd": tmp_path,
    }
    flags = ["--cluster", "dgx-h100", "--gpus", "1", "--batch", "1", "--seq", "128"]
    assert cli.json("plan", "someone/model", *flags, **options)["parameters"] == 620_791_808
    assert "no file or folder someone/other" in cli.error("plan", "someone/other", *flags, **options)
