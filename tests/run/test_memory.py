"""What a run says of its memory: a lower bound before the work, and the measured peak after it."""

import json
import re
import subprocess
import sys

import pytest
import torch

import functrain as ft
from helpers import FAMILIES, batch, bundle_of, read_json

UNITS = {"kB": 1e3, "MB": 1e6, "GB": 1e9}


def least_bytes(printed):
    number, unit = re.search(r"needs at least ([\d.,]+) (\w+) of memory", printed).groups()
    return float(number.replace(",", "")) * UNITS[unit]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_activations_that_are_counted_are_at_most_those_that_autograd_keeps(family):
    base, rows = bundle_of(family), batch(rows=16, length=48)
    params = {name: leaf.requires_grad_() for name, leaf in base.params.items()}
    weights, kept = {leaf.untyped_storage().data_ptr() for leaf in params.values()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        ft.losses.next_token(base.model)(params, rows)
    saved = sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights)
    estimate = ft.run.estimate_memory(
        base.model, ft.make_step(ft.losses.next_token(base.model), ft.optim.chain()).init(base.params), 16, 48
    )
    assert saved / 5 < estimate.peak - estimate.state <= saved


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_a_run_ends_with_the_peak_that_the_system_measured(corpus, tmp_path):
    words = f"pretrain --model mini-llama --steps 1 --length 32 --data {corpus} --out {tmp_path}/run".split()
    # A small parent, since a child's figure starts at its parent's.
    parent = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    command = [sys.executable, "-c", parent, sys.executable, "-m", "functrain_recipes", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    peak = read_json(tmp_path / "run/summary.json")["peak_memory_bytes"]
    assert least_bytes(done.stderr) < peak == pytest.approx(1024 * int(done.stdout.split()[-1]), rel=0.05)
    assert f"used up to {peak / 1e9:.2f} GB" in done.stdout


@pytest.mark.parametrize("command", ["quantize", "compress", "shrink -k 1 -t 0 -f 8192"])
def test_a_pass_that_cannot_fit_is_refused_before_any_work(command, cli, refused, corpus, tmp_path, monkeypatch):
    """The Hessian of this MLP takes 1.07 GB."""
    (tmp_path / "wide.json").write_text(json.dumps(ft.models.SIZES["tiny-llama"] | {"intermediate_size": 16384}))
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 200_000, "SC_PAGE_SIZE": 4000}.get)
    words = (command, "--model", tmp_path / "wide.json", "--data", corpus, "--out", tmp_path / "run")
    assert "and this machine has 800.0 MB. What helps:" in cli(*words, "--dry-run").err
    assert "and this machine has 800.0 MB. What helps:" in refused(*words)
    assert not (tmp_path / "run").exists()


def test_the_bound_follows_the_records_and_not_the_limit_on_them(cli, tmp_path):
    ft.save(tmp_path / "model", bundle_of(ft.models.SIZES["tiny-llama"] | {"max_position_embeddings": 4096}))

    def bound(words, length):
        records = [{"prompt": f"{n}", "completion": " a" * words} for n in range(12)]
        (data := tmp_path / "records.json").write_text(json.dumps(records))
        how = f"finetune --steps 1 --length {length} --model", tmp_path / "model", "--data", data
        return least_bytes(cli(*how, "--out", tmp_path / f"{words}-{length}").err)

    assert bound(5, 512) == bound(5, 4096) < bound(200, 512)


@pytest.mark.parametrize("command", ["eval --windows 1 --model", "generate --model", "compare --windows 1 tiny-llama"])
def test_inference_counts_at_least_the_weights(command, cli):
    weights = 4 * ft.tree.size(ft.load("tiny-llama").params)
    assert 0.99 * weights < least_bytes(cli(command, "tiny-llama").err) < 3 * weights


def test_a_model_with_whole_tensor_scales_has_a_bound_too(cli, corpus, tmp_path):
    words = "compress --length 16 --calib-size 4 --eval-windows 2 --data", corpus
    cli(*words, "--model tiny-llama --quant-cfg FP8_DEFAULT_CFG --out", tmp_path / "fp8")
    assert least_bytes(cli(*words, "--model", tmp_path / "fp8", "--out", tmp_path / "sparse").err) > 90_000
