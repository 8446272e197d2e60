"""Help, and what a mistyped command line is told."""

import subprocess
import sys
from inspect import signature

import pytest

import torchtwin
from tests.report.twins import twin_file
from torchtwin.cli.commands import COMMANDS, GROUPS
from torchtwin.cli.main import main
from torchtwin.cli.parsing import parse


def test_help_groups_every_command_with_an_example(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    for title, commands in GROUPS.items():
        group = text.partition(f"{title}:\n")[2].partition("\n\n")[0]
        assert all(f"$ torchtwin {each.name}" in group for each in commands)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_each_command_has_help_an_example_and_the_arguments_of_its_function(command):
    assert command.example in parse([*command.words, "--help"]) == parse(["help", *command.words])
    assert parse(command.example.split()[1:])[0] is command
    arguments = set(signature(getattr(torchtwin, "_".join(command.words))).parameters)
    options = {each.name for each in command.params} | {"command"} & arguments
    assert options - {"json", "help", "html", "force"} == arguments - {"force"}


def test_help_imports_nothing_slow():
    code = """
import sys
from torchtwin.cli import commands, parsing
parsing.parse(["--help"])
for command in commands.COMMANDS:
    parsing.parse([*command.words, "--help"])
print(*{"torch", "numpy", "scipy", "rich", "jinja2", "psutil"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("shwo job.twin", "Did you mean `torchtwin show`?"),
        ("REPLAY", "Did you mean `torchtwin replay`?"),
        ("diag", "Did you mean `torchtwin diagnose`?"),
        ("record", "Did you mean `torchtwin capture`?"),
        ("job.twin", "`torchtwin show job.twin`"),
        ("python train.py", "`torchtwin capture -o job.twin -- python train.py`"),
        ("xyzzy", "The commands are demo, "),
        ("calibrate netwrk", "`torchtwin calibrate network`"),
        ("replay job.twin --iteration=3", "--iterations"),
        ("show job.twin --jsn", "--json"),
        ("show job.twin --xyzzy", "See `torchtwin show --help`"),
        ("capture -o a.twin python train.py --batch 8", "-- python train.py --batch 8"),
        ("show a.twin --against b.json c.json", "which run is c.json of?"),
        ("demo now", "extra argument (now)"),
        ("show job.twin --rank -1", "--rank"),
        ("show job.twin --against a --max-slowdown nan", "--max-slowdown"),
    ],
)
def test_a_mistake_is_answered_with_what_was_meant(words, told, capsys):
    assert main(words.split()) == 2
    said = capsys.readouterr()
    assert told in said.err and said.out == ""


def test_inputs_may_stand_among_flags_or_begin_with_a_dash(tmp_path, monkeypatch):
    assert parse(["show", "a.json", "--salvage", "b.json"])[1]["inputs"] == ("a.json", "b.json")
    twin_file(tmp_path / "-odd.twin")
    monkeypatch.chdir(tmp_path)
    assert main(["show", "--", "-odd.twin"]) == 0


def test_the_users_command_keeps_its_own_flags():
    command = ["python", "train.py", "--help", "--json", "--", "x"]
    _, options = parse(["capture", "-o", "a.twin", "--", *command])
    assert options == {"output": "a.twin", "command": command}
