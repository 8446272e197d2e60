"""What is kept of a command line, a path and a piece of text."""

import shlex

import pytest

from torchtwin.redaction.commands import redact_command
from torchtwin.redaction.paths import short_paths
from torchtwin.redaction.text import Redactor, redact


@pytest.fixture(autouse=True)
def _as_alice(monkeypatch):
    monkeypatch.setenv("HOME", "/nfs/alice")
    monkeypatch.setenv("USER", "alice")
    monkeypatch.chdir("/")


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (
            "/home/al/env/bin/python -u /home/al/train.py --batch-size 32",
            "python -u train.py --batch-size 32",
        ),
        (
            "python t.py --hf-token hf_x --password=x --url https://a:b@c/d.py",
            "python t.py --hf-token *** --password=*** --url ***",
        ),
        (
            "python t.py --pin 1234 --code=1234 -p 1234 1234 --lr=3e-4",
            "python t.py --pin *** --code=*** -p *** *** --lr=3e-4",
        ),
        ("python t.py --steps 4111111111111111 --steps hunter2", "python t.py --steps *** --steps ***"),
        (
            "python t.py -phunter2 -p=x -lr 0.1 --password --hunter2",
            "python t.py -p*** -p=*** -lr 0.1 --password ***",
        ),
        (
            "python t.py --password true --amp true --dtype=bf16",
            "python t.py --password *** --amp true --dtype=bf16",
        ),
        (
            "HF_TOKEN=x python t.py db.pass=12 +optim.lr=0.1 data=/a/b",
            "HF_TOKEN=*** python t.py db.pass=*** +optim.lr=0.1 data=***",
        ),
        (
            "python t.py hunter2 aHVudGVyMg== aHVud=GVy second.py -m hunter2",
            "python t.py *** *** *** *** -m ***",
        ),
        ("python -c 'login(\"x\") # a/b.py' x.py", "python -c *** ***"),
        ("bash -c 'python t.py --token x'", "bash -c ***"),
        ("python https://a:b@c/t.py", "python ***"),
        (
            "python -m torch.distributed.run --nproc-per-node 2 --rdzv-endpoint h:1 -m a.b",
            "python -m torch.distributed.run --nproc-per-node 2 --rdzv-endpoint *** -m a.b",
        ),
    ],
)
def test_a_command_keeps_only_harmless_words(given, kept):
    assert redact_command(shlex.split(given)) == redact_command(kept.split()) == tuple(kept.split())


@pytest.mark.parametrize(
    "kept",
    [
        {"/home/bob/gpt/train.py": "train.py", "/home/bob/gpt/models/net.py": "models/net.py"},
        {"/home/bob/train.py": "train.py", "/home/bob/gpt/net.py": "gpt/net.py"},
        {"/home/bob/env/lib/python3.11/site-packages/timm/layers/mlp.py": "timm/layers/mlp.py"},
        {"/scratch/bob/train.py": "train.py", "/opt/shared/net.py": "net.py"},
        {"/tmp/launch.py": "launch.py", "/tmp/runs-of-alice/gpt/net.py": "gpt/net.py"},
        {"/srv/gpt/a/net.py": "a/net.py", "/srv/gpt/b/net.py": "b/net.py"},
        {"/home/bob/net.py": "net.py", "/Users/eve/net.py": "net.py"},
        {r"C:\Users\Bob Smith\gpt\train.py": "train.py", "../../bob/net.py": "net.py"},
        {"home/bob/gpt/net.py": "gpt/net.py", "/home/bob.smith": "~", "s3://key:secret@bucket": "~"},
        {"models/net.py": "models/net.py", "<string>": "<string>", "": ""},
    ],
)
def test_a_path_is_named_from_its_project_or_package(kept):
    assert short_paths(kept) == kept
    assert all(short == again for short, again in short_paths(kept.values()).items())


def test_the_working_directory_is_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(short_paths([f"{tmp_path}/bin/train.py", f"{tmp_path}/src/net.py"]).values()) == [
        "bin/train.py",
        "src/net.py",
    ]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/home/bob/runs/a.json is empty, as is /data/bob/b.json.", "a.json is empty, as is b.json."),
        ("cannot write to /home/bob, or ~bob/x, or /scratch/alice.", "cannot write to ~, or x, or ~."),
        ('File "/Users/Bob Smith/My Work/t.py", line 3', 'File "t.py", line 3'),
        (r"load C:\Users\bob\w.pt and ../../bob/v.pt", "load w.pt and v.pt"),
        ("--- a/home/bob/t.py", "--- t.py"),
        ("get https://me:pw@host/set?sig=1 now", "get https://*** now"),
        ("login(password='a b', hf_token=abc) --token xyz", "login(password=***, hf_token=***) --token ***"),
        ('{"api_key": "abc"} Bearer abc hf_' + "a1" * 17, '{"api_key": ***} Bearer *** ***'),
    ],
)
def test_text_loses_addresses_paths_and_credentials(given, kept):
    assert redact(given) == redact(kept) == kept


@pytest.mark.parametrize(
    "text",
    [
        "train/forward/attn at 3 GB/s, and/or 1/2/3",
        "x = (a + b)/n/2 + y[i]/n/2 + a // b / c",
        "Torch-Compiled Region: 0/0",
        "void at::native::kernel<4, float>(int, char*)",
        'next_token=tokens[0]; eos_token="</s>"; password == other',
        "torchrun \\\n  -m torchtwin.strategies configs/gpt.json",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_text_that_quotes_a_command_or_its_secret():
    words = ["python", "t.py", "positional", "--wandb-key", "abc123xyz", "--url", "db://me:s3cr3t@host"]
    text = f"`{shlex.join(words)}` and `torchrun {shlex.join(words[1:])}` raised: bad abc123xyz, s3cr3t"
    shown = "t.py *** --wandb-key *** --url ***"
    assert Redactor([words])(text) == f"`python {shown}` and `torchrun {shown}` raised: bad ***, ***"
