"""`--optimizer`."""

import json

import pytest

import functrain as ft
from helpers import assert_close, assert_same_bits, plots_of, read_json

QUICK = "--model tiny-llama --length 16 --batch-size 4 --eval-windows 4 --steps 8"
OWN = """
import functrain as ft

def momentum(lr, beta, other=3):
    return ft.optim.chain(ft.optim.momentum(beta), ft.optim.scale_by_lr(lr))

def greedy(lr, gamma):
    pass

def torchlike(lr):
    return lr

def counting(lr):
    calls = []

    def update(grads, state, params, *, step, key):
        calls.append(1)
        return ft.tree.scale(-1 / len(calls), grads), state

    return ft.Transform(lambda params: {}, update)
"""


@pytest.mark.parametrize("name", ["lion", "adafactor", "soap", "schedule-free", "averaged-adamw"])
def test_each_trains_through_a_cut_resumes_and_exports_what_it_evaluated(name, cli, corpus, tmp_path):
    command = (
        "prune-train",
        QUICK,
        "--calib-size 4 --pruning-warmup-steps 2 --optimizer",
        name,
        "--data",
        corpus,
        "--out",
    )
    cli(*command, tmp_path / "whole")
    cli(*command, tmp_path / "stopped", "--stop-at 4")
    cli(*command, tmp_path / "stopped")
    whole, summary = ft.load(tmp_path / "whole"), read_json(tmp_path / "whole/summary.json")
    assert_same_bits(ft.load(tmp_path / "stopped").params, whole.params)
    cli("export", tmp_path / "whole", "--out", tmp_path / "again")
    assert_same_bits(ft.load(tmp_path / "again").params, whole.params)
    saved = ft.load_checkpoint(tmp_path / "whole")
    held_out = ft.data.prepare(str(corpus), whole.tokenizer, length=16, batch_size=4, eval_windows=4).held_out
    exported, last = (
        ft.evaluate.perplexity(m, p, held_out)["loss"]
        for m, p in ((whole.model, whole.params), (saved.bundle.model, saved.state.params))
    )
    assert exported == pytest.approx(summary["eval/loss"], abs=1e-5) and exported < summary["before"]["eval/loss"]
    assert (abs(last - exported) > 1e-4) == (name in ("schedule-free", "averaged-adamw"))


def test_a_users_optimizer_gets_the_options_that_it_names(cli, refused, corpus, tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN)
    command = ("pretrain", QUICK, "--lr 0.1 --beta 0.5 --data", corpus, "--optimizer")
    cli(*command, f"{file}:momentum", "--out", tmp_path / "own")
    cli(*command, "sgdm --out", tmp_path / "ours")
    assert_close(ft.load(tmp_path / "own").params, ft.load(tmp_path / "ours").params, 1e-6)
    assert "repeat it after --optimizer" in refused("pretrain --config", tmp_path / "own")
    causes = {
        "greedy": "gamma",
        "torchlike": "not a functrain.Transform",
        "counting": "not in Python",
        "no": "defines no",
    }
    for name, cause in causes.items():
        assert cause in refused(*command, f"{file}:{name}", "--out", tmp_path / "bad")
    assert "There are: adamw" in refused(*command, "adamx --out", tmp_path / "bad") and not (tmp_path / "bad").exists()


def test_diagnose_plots_the_spectrum(cli, corpus, tmp_path):
    cli("diagnose", QUICK, "--probes spectrum@4 sharpness@4 --data", corpus, "--out", tmp_path)
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert max(row["spectrum/nodes"]) == pytest.approx(row["sharpness"], rel=0.02)
    assert sum(row["spectrum/weights"]) == pytest.approx(1, abs=1e-4)
    assert all(f"step {step}" in plots_of(tmp_path / "report.html")["Hessian spectrum"] for step in (4, 8))


def test_an_edited_optimizer_does_not_resume_and_one_that_misreads_lr_is_told(cli, refused, corpus, tmp_path):
    code = "import functrain as ft\ndef own(lr):\n    return ft.Transform(dict, lambda g, s, p, step, key: ({}, s))\n"
    words = (f"pretrain --model tiny-llama --steps 1 --optimizer {tmp_path}/own.py:own --data", corpus, "--out")
    (file := tmp_path / "own.py").write_text(code.format("ft.tree.scale(-lr(step), g)"))
    cli(*words, tmp_path / "run")
    file.write_text(file.read_text() + "# a remark\n")
    cli(*words, tmp_path / "run")
    file.write_text(code.format("ft.tree.scale(-2 * lr(step), g)"))
    assert "the optimizer's code changed" in refused(*words, tmp_path / "run")
    file.write_text(code.format("ft.tree.scale(-lr, g)"))
    assert "Call lr(step)" in refused(*words, tmp_path / "other")
