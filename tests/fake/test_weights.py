"""Pretrained models are loaded from headers, or from a config alone."""

import hashlib
import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from torchtwin.fake_cuda.checkpoints import Checkpoints
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.weights import hub
from torchtwin.fake_cuda.weights.loaders import load_without_weights
from torchtwin.patches import Patches

tf = pytest.importorskip("transformers")
constants = pytest.importorskip("huggingface_hub.constants")
safetensors = pytest.importorskip("safetensors.torch")
COMMIT = "c0" * 20
SMALL = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}


@contextmanager
def no_weights(tmp_path):
    with FakeDevice() as device, Patches() as patches:
        Checkpoints(device.gpus.notices, lambda path: False).install(patches)
        load_without_weights(patches, device.gpus.notices, tmp_path / "ours", lambda path: False)
        yield device


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def shapes(model):
    return {name: (each.shape, each.dtype) for name, each in model.named_parameters()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One model as shards and as a pickle, and its shapes."""
    folder, model = tmp_path_factory.mktemp("models"), tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL))
    model.save_pretrained(folder / "shards", max_shard_size="3MB")
    model.config.save_pretrained(folder / "pickle")
    torch.save(model.state_dict(), folder / "pickle/pytorch_model.bin")
    return folder, shapes(model)


@pytest.fixture
def sent_bytes(saved, monkeypatch):
    """The lengths of the replies of a hub that serves the saved models."""
    lengths = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].split("/")
            if "us" not in parts:
                return self.reply(404, b"")
            folder = saved[0] / parts[parts.index("us") + 1]
            if "tree" in parts:
                files = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": digest(f)}
                    for f in folder.iterdir()
                ]
                return self.reply(200, json.dumps(files).encode())
            if "api" in parts:
                return self.reply(200, json.dumps({"id": f"us/{folder.name}", "sha": COMMIT}).encode())
            if not (file := folder / parts[-1]).exists():
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            start, _, end = self.headers.get("range", "bytes=0-999999999")[6:].partition("-")
            status = 206 if "range" in self.headers else 200
            return self.reply(status, file.read_bytes()[int(start) : int(end) + 1], {"ETag": digest(file)})

        do_HEAD = do_GET

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {
                "X-Repo-Commit": COMMIT,
                "Content-Length": len(body),
                **dict(headers),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                lengths.append(self.wfile.write(body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(sys.modules["huggingface_hub.hf_api"].api, "endpoint", endpoint)
        monkeypatch.setattr(hub, "_SMALL_BYTES", 0)
        yield lengths
        server.shutdown()


@pytest.mark.parametrize("name", ["shards", "pickle"])
def test_only_headers_come_from_the_hub_and_none_stays_in_the_cache(name, saved, sent_bytes, tmp_path):
    with no_weights(tmp_path) as device:
        model = tf.AutoModelForCausalLM.from_pretrained(f"us/{name}", cache_dir=tmp_path / "cache")
        assert shapes(model) == saved[1] and not device.notes
    assert 0 < sum(sent_bytes) < sum(file.stat().st_size for file in (saved[0] / name).iterdir()) / 8
    cached = list((tmp_path / "cache").glob("*/snapshots/*/*"))
    assert cached and all(file.read_bytes() == (saved[0] / name / file.name).read_bytes() for file in cached)


def test_70_billion_weights_from_a_config(tmp_path):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    tf.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, dtype="bfloat16").save_pretrained(
        tmp_path
    )
    with no_weights(tmp_path) as device:
        model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
        assert model.num_parameters() == 70_553_706_496
        assert torch.cuda.memory_allocated() == pytest.approx(2 * 70_553_706_496, rel=1e-4)
        assert [note.code for note in device.notes] == ["no-weights"]


def test_a_multimodal_config_has_the_dtype_of_its_language_model(tmp_path):
    text = SMALL | {"model_type": "llama", "dtype": "bfloat16"}
    tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(num_hidden_layers=1), text_config=text).save_pretrained(
        tmp_path
    )
    with no_weights(tmp_path):
        assert tf.LlavaForConditionalGeneration.from_pretrained(tmp_path).dtype is torch.bfloat16


@pytest.mark.parametrize("shard", [None, b"version https://git-lfs.github.com/spec/v1\n"])
def test_what_a_fake_run_saved_loads_again_and_so_does_a_clone_with_pointers(shard, tmp_path):
    with no_weights(tmp_path) as device:
        model = tf.MixtralForCausalLM(tf.MixtralConfig(**SMALL, tie_word_embeddings=True)).cuda()
        model.save_pretrained(tmp_path, max_shard_size="3MB")
        for file in tmp_path.glob("*.safetensors") if shard else ():
            file.write_bytes(shard)
        loaded, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert shapes(loaded) == shapes(model) and not any(report.values())
        assert ("no-weights" in [note.code for note in device.notes]) == bool(shard)


def test_a_wrong_variant_is_still_an_error(saved, tmp_path):
    with no_weights(tmp_path), pytest.raises(OSError, match="fp16"):
        tf.AutoModel.from_pretrained(saved[0] / "shards", variant="fp16")


def test_a_file_keeps_the_values_that_it_has(tmp_path):
    safetensors.save_file(
        {"tokens": torch.arange(6), "scales": torch.full((2,), 0.5)}, path := tmp_path / "data"
    )
    with no_weights(tmp_path):
        whole = safetensors.load_file(path, device=0)
        assert whole["tokens"].is_cuda and (whole["tokens"].sum() * whole["scales"][0]).item() == 7.5
        os.truncate(cut := path.rename(tmp_path / "cut"), cut.stat().st_size - 56)
        assert safetensors.load_file(cut)["tokens"].shape == (6,)


def test_a_module_that_is_half_imported_is_patched_once_it_is_whole(tmp_path, monkeypatch):
    (tmp_path / "half.py").write_text("import builtins\nbuiltins.midway()\nvalue = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    with Patches() as patches:
        patches.set(
            sys.modules["builtins"],
            "midway",
            lambda: patches.when_imported("half", lambda m: seen.append(m.value)),
        )
        __import__("half")
    assert seen == [sys.modules.pop("half").value]
