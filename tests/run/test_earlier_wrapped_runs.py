"""Release 11c0c43 kept a wrapped model's state under transformers' names. Its stopped runs open and resume.

Never regenerate tests/reference/format-2/wrapped. Each run there stopped after two of its four steps, and `losses.json`
has the losses of that release's unbroken runs.
"""

import shutil

import pytest
from safetensors.torch import load_file, save_file

import functrain as ft
from helpers import REFERENCE, assert_close, read_json, stock, tokens

pytestmark = pytest.mark.slow

STORED = REFERENCE / "format-2/wrapped"
LOSSES = read_json(STORED / "losses.json")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("run", LOSSES)
def test_it_opens_and_resumes_to_the_losses_of_that_release(run, cli):
    module = stock(f"{run.partition('-')[0]}-start")
    stored = load_file(f"{run}/checkpoints/step-000002/state.safetensors")
    params = {name.removeprefix("params/"): leaf for name, leaf in stored.items() if name.startswith("params/")}
    assert not module.load_state_dict(params, strict=False).unexpected_keys
    opened = ft.load_checkpoint(run).bundle
    assert_close(opened.model.apply(opened.params, tokens()), module(tokens()).logits, 1e-5)

    assert "from step 2" in cli("diagnose --config", f"{run}/config.json", "--stop-at 3").err
    assert "from step 3" in cli("diagnose --config", f"{run}/config.json").err
    assert ft.load_metrics(run)["loss"].tolist() == pytest.approx(LOSSES[run], abs=2e-5)


def test_other_starting_weights_are_still_refused(refused):
    weights = load_file("granite4-start/model.safetensors")
    save_file({name: -leaf for name, leaf in weights.items()}, "granite4-start/model.safetensors")
    assert "the starting model changed" in refused("diagnose --config granite4/config.json")


def test_statistics_of_rows_cannot_follow_a_transposed_matrix_and_the_weights_still_export(cli, refused):
    assert "in another layout" in refused("diagnose --config gpt2-adafactor/config.json")
    cli("export gpt2-adafactor --out exported")
    stored = load_file("gpt2-adafactor/checkpoints/step-000002/state.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    assert_close(stock("exported").state_dict()[name], stored[f"params/{name}"], 0)
