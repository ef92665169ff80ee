"""Help, completion, the version, and missing extras."""

import os
import pty
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from typing import get_type_hints

import pytest

from functrain_recipes.cli import COMMANDS, _command


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example_that_parses(name, cli):
    command = _command(name)
    assert f"Example: functrain {name} {command.example}" in " ".join(cli(name, "--help").out.split())
    assert isinstance(command.parse(shlex.split(command.example)), command.options)


def test_the_options_that_matter_come_first(cli):
    shown = cli("prune-train --help").out
    listed = shown[shown.index("Example:") :].split("\n", 2)[2]
    places = [listed.index(f" {flag} ") for flag in ("--model", "--data", "--steps", "--neuron-sparsity", "--seed")]
    assert re.findall(r"(?m)^\W+(\w[\w-]*) options ", listed)[:4] == ["common", "prune-train", "model", "data"]
    assert places == sorted(places) and "The share of MLP neurons" in shown and "--max-steps is --steps" in shown


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_holds_on_a_terminal(no_color):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "functrain_recipes", "report", "--help"], stdout=theirs, env=environment, check=True
    )
    assert (b"\x1b[" in os.read(ours, 9999)) == (not no_color)


def test_bash_completes_commands_and_their_options(cli, tmp_path):
    (tmp_path / "script").write_text(cli("--completion bash").out)

    def completed(line):
        call = f"""source ./script; COMP_LINE="{line}"; COMP_POINT=${{#COMP_LINE}}; COMP_WORDS=({line})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); $(complete -p functrain | sed 's/.*-F //; s/ .*//')
            echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", call], cwd=tmp_path, text=True)

    assert completed("functrain shr").startswith("shrink")
    assert "--neuron-sparsity" in completed("functrain prune-train --neuron-s")


def test_the_version_is_the_packages(cli):
    assert cli("--version").out.strip() == version("functrain")


@pytest.mark.parametrize("extra", ["wandb", "tensorboard"])
def test_a_missing_logger_names_the_command_that_installs_it(extra, refused, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, extra, None)
    assert refused(f"diagnose --model tiny-gpt2 --{extra} --out", tmp_path).endswith(f"pip install {extra}")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_is_listed_once(name, cli):
    listed = re.findall(r"(?m)^. (--[\w-]+)", cli(name, "--help").out.partition("Other spellings")[0])
    hints = get_type_hints(_command(name).options, include_extras=True)
    flags = [f"--{x.replace('_', '-')}" for x, hint in hints.items() if not re.search("Suppress|Positional", str(hint))]
    assert sorted(listed) == sorted(flags)
