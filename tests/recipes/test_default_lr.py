"""A default learning rate backs off on a model that it would harm."""

from dataclasses import replace

import pytest

import functrain as ft
from helpers import assert_same_bits, read_json, rows_of

QUICK = "prune-train --length 32 --batch-size 4 --eval-windows 8 --steps 12 --calib-size 16 --neuron-sparsity 0.1"


@pytest.fixture(scope="module")
def models(tmp_path_factory, corpus):
    """Two folders with one function. In `sensitive`, as in pythia-70m, the head reads very large activations."""
    folder = tmp_path_factory.mktemp("models")
    base = ft.load(ft.models.SIZES["tiny-neox"] | {"tie_word_embeddings": False})
    data = ft.data.prepare(str(corpus), base.tokenizer, length=32, batch_size=8)
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-2))
    *_, last = ft.loop(step, step.init(base.params), data.source, 60)
    params = last.state.params
    ft.save(folder / "plain", replace(base, params=params))
    scaled = {name: 1000 * params[name] for name in ("final_norm.weight", "final_norm.bias")}
    scaled["head.weight"] = params["head.weight"] / 1000
    ft.save(folder / "sensitive", replace(base, params=params | scaled))
    return folder


@pytest.fixture
def train(cli, models, corpus, tmp_path):
    def run(model, out, *flags):
        cli(QUICK, "--model", models / model, "--data", corpus, "--out", tmp_path / out, *flags)
        return tmp_path / out

    return run


def rate_of(run):
    """Returns the rate that the run records, which must be the one that it trained at."""
    lr = read_json(run / "config.json")["options"]["lr"]
    assert max(row["lr"] for row in rows_of(run)) == pytest.approx(lr)
    assert read_json(run / "training_args.json")["lr"] == lr
    return lr


def test_the_default_backs_off_and_a_given_rate_does_not(train):
    default = train("sensitive", "default", "--residual-sparsity 0")
    given = train("sensitive", "given", "--residual-sparsity 0 --lr 3e-4")
    assert rate_of(default) < rate_of(given) == 3e-4
    assert read_json(default / "summary.json")["eval/loss"] < read_json(given / "summary.json")["eval/loss"] - 0.1


def test_the_trial_leaves_no_trace_on_a_model_that_takes_the_usual_rate(train):
    default, given = train("plain", "default"), train("plain", "given", "--lr 3e-4")
    assert_same_bits(ft.load(default).params, ft.load(given).params)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_resumes_at_the_rate_that_it_chose(train, optimizer):
    whole = train("sensitive", "whole", "--optimizer", optimizer)
    train("sensitive", "stopped", "--stop-at 5 --optimizer", optimizer)
    resumed = train("sensitive", "stopped", "--optimizer", optimizer)
    assert rate_of(resumed) == rate_of(whole) < 3e-4
    assert_same_bits(ft.load(resumed).params, ft.load(whole).params)


@pytest.mark.parametrize(
    "command",
    [
        "finetune --train-embeddings",
        "finetune --train-embeddings --pattern 0.1 --calib-size 4",
        "pretrain",
        "diagnose",
        "shrink -k 1 -f 40 --calib-size 4",
    ],
)
def test_every_command_backs_off_and_resumes_at_that_rate(command, cli, models, corpus, tmp_path):
    words = (command, "--length 32 --batch-size 4 --steps 4 --warmup 0 --data", corpus, "--out")
    cli(*words, tmp_path / "plain", "--model", models / "plain")
    for stop in ("--stop-at 2", ""):
        cli(*words, tmp_path / "sensitive", "--model", models / "sensitive", stop)
    plain, sensitive = ([row["lr"] for row in rows_of(tmp_path / name)] for name in ("plain", "sensitive"))
    assert all(lower < usual / 2 for lower, usual in zip(sensitive, plain, strict=True))


def test_the_held_out_rows_have_no_say(train, tmp_path):
    """On noise every rate raises the loss, so a trial that read these rows would back off."""
    noise = tmp_path / "noise.txt"
    noise.write_text("QZ~|" * 200)
    assert rate_of(train("plain", "run", "--eval-data", noise)) == 3e-4


def test_the_stream_is_cut_by_default_only_where_the_model_allows_it(train, refused, models, corpus, tmp_path):
    assert read_json(train("plain", "run") / "summary.json")["residual_sparsity"] == 0
    for asked in ("--residual-sparsity 0.25", "--residual-prune-steps 2"):
        message = refused(QUICK, asked, "--model", models / "plain", "--data", corpus, "--out", tmp_path / "refused")
        assert "LayerNorm" in message
