"""Extensions from outside the package, on public names alone."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import functrain as ft
from helpers import assert_close, assert_same_bits, stock, tokens
from llama_cpp import needs_llama_cpp

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, run_name="__main__"):
        return runpy.run_path(str(EXAMPLES / name), run_name=run_name)

    return run


def test_a_new_optimizer_trains_and_without_its_slow_average_is_adam(example):
    ademamix = example("own_optimizer.py")["ademamix"]
    losses = ft.load_metrics("runs/ademamix")["loss"]
    assert losses[-1] < losses[0] - 1
    x = torch.nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
    step, adam = (
        ft.make_step(lambda x, batch, key: ((x**4).sum(), 1), ademamix(0.1, alpha=0.0)),
        torch.optim.Adam([x], 0.1),
    )
    state = step.init(x.detach().clone())
    for _ in range(5):
        state, x.grad = step(state, {})[0], 4 * x.detach() ** 3
        adam.step()
    assert_close(state.params, x.detach())


def test_a_new_score_decides_what_is_pruned(example):
    found = example("own_score.py")
    base, step, data = found["base"], found["step"], found["data"]
    assert sum(len(found["result"].state.params[f"blocks.{i}.up.weight"]) for i in (0, 1)) == 48

    state = step(step.init(ft.load("tiny-llama").params), data.source(None)[0])[0]
    nu, weights = ft.tree.find(state.opt, "nu"), state.params
    sums = {"gate": 1, "up": 1, "down": 0}
    expected = sum((weights[k := f"blocks.0.{name}.weight"] ** 2 * nu[k]).sum(dim) for name, dim in sums.items())
    assert_close(found["saliency"](base.axes, "mlp", state)["mlp.0"], expected, 1e-5)

    def first_layer_first(axes, kind, state):
        return {name: x * 0 + (name == "mlp.1") for name, x in found["saliency"](axes, kind, state).items()}

    edit = ft.prune.gradual(base.axes, [found["plan"]], score=first_layer_first)
    params = ft.fit(step, state, data.source, steps=20, out="other", edit=edit).state.params
    assert len(params["blocks.0.up.weight"]) < 10 < 40 < len(params["blocks.1.up.weight"])


def test_a_new_recipe_prunes_sparsifies_and_tunes(example):
    assert example("own_recipe.py")["result"].summary["steps"] == 30
    down = stock("runs/three/model").model.layers[0].mlp.down_proj.weight
    assert down.shape == (32, 32) and ((down.view(32, -1, 4) != 0).sum(2) == 2).all()


def test_a_new_architecture_is_trained_stopped_resumed_pruned_and_quantized(example, short_text):
    found = example("own_architecture.py")
    base, trained, small, data = (found[name] for name in ("base", "trained", "small", "data"))
    assert not found["stopped"].finished and int(found["stopped"].state.step) == 15
    assert ft.load_metrics("runs/gated")["step"].tolist() == list(range(1, 41))
    unbroken = ft.fit(found["step"], found["step"].init(base.params), data.source, steps=40, out="unbroken")
    assert_same_bits(trained.params, unbroken.state.params)
    gate = "blocks.1.o_gate.weight"
    assert not torch.equal(trained.params[gate], base.params[gate])

    # A gate of zeros is a half everywhere, which a plain Llama computes with half of its output matrix.
    shut = {name: 0 * leaf if "o_gate" in name else leaf for name, leaf in trained.params.items()}
    halved = {name: leaf / 2 if name.endswith(".o.weight") else leaf for name, leaf in trained.params.items()}
    assert_close(trained.model.apply(shut, tokens()), found["llama"].model.apply(halved, tokens()), 1e-5)

    loaded = ft.load("gated-small", architecture=found["Gated"])
    assert_same_bits(loaded.model.apply(loaded.params, tokens()), small.model.apply(small.params, tokens()))
    codes = load_file("gated-small/model.safetensors")["blocks.1.o_gate.codes"]
    assert codes.dtype == torch.uint8 and codes.shape == (16, 32 // 2)
    before, after, final = (
        ft.evaluate.perplexity(bundle.model, bundle.params, data.held_out)["loss"] for bundle in (base, trained, loaded)
    )
    assert after < before - 1 and final < after + 0.1


TINY = [size for size in ft.models.SIZES if size.startswith("tiny-")]


@pytest.fixture
def short_text(corpus, monkeypatch):
    """In place of Python's library, which takes seconds to read."""
    prepare = ft.data.prepare
    monkeypatch.setattr(ft.data, "prepare", lambda text, *others, **how: prepare(str(corpus), *others, **how))


@pytest.mark.parametrize("size", TINY)
def test_a_new_pass_runs_on_every_family(size, example, short_text):
    small = example("own_pass.py", "example")["main"](size)
    again = ft.load(f"runs/ria-{size}/model")
    assert len(small.masks) == sum(map(len, small.model.matrices))
    assert all((live.unflatten(1, (-1, 4)).sum(2) == 2).all() for live in again.masks.values())
    expected = small.model.apply(small.params, tokens())
    assert_close(again.model.apply(again.params, tokens()), expected, 1e-6)
    if size != "tiny-connectome":
        assert_close(stock(f"runs/ria-{size}/model")(tokens()).logits, expected, 1e-5)


@pytest.mark.parametrize("size", TINY)
def test_a_new_overlay_trains_under_a_mask_is_cut_resumes_and_is_exported(size, example, short_text):
    main = example("own_overlay.py", "example")["main"]
    base, unbroken = main(size, "unbroken")
    assert not main(size, "stopped", stop_at=7)[1].finished
    assert_same_bits(main(size, "stopped")[1].state, unbroken.state)
    params, losses = unbroken.state.params, ft.load_metrics("unbroken")["loss"]
    assert losses[-5:].mean() < losses[:5].mean() - 0.1 and torch.equal(
        params["embed.weight"], base.params["embed.weight"]
    )
    assert sum(len(params[f"blocks.{i}.up.outer"]) for i in (0, 1)) == 1.5 * len(base.params["blocks.0.up.weight"])

    expected, exported = base.model.apply(params, tokens()), ft.load("stopped/model")
    assert exported.model.linear is ft.models.linear and not exported.frozen
    assert all(torch.equal(exported.params[name] != 0, live) for name, live in exported.masks.items())
    assert not torch.equal(exported.params["blocks.0.q.weight"], params["blocks.0.q.weight"])
    for bundle in (exported, ft.load_checkpoint("stopped").bundle):
        assert_close(bundle.model.apply(bundle.params, tokens()), expected, 1e-5)
    if size != "tiny-connectome":
        assert_close(stock("stopped/model")(tokens()).logits, expected, 1e-5)


def test_the_slurm_script_starts_torchrun_on_each_node(tmp_path):
    """With stand-ins for Slurm's two commands and for torchrun."""
    for name, body in {
        "scontrol": "echo first; echo second",
        "srun": 'SLURM_NODEID=1 "$@"',
        "torchrun": 'echo "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_NNODES": "2",
        "SLURM_JOB_NODELIST": "n",
    }
    started = subprocess.check_output(
        ["bash", EXAMPLES / "published.slurm", "shrink", "--shard"], env=environment, text=True
    )
    assert started.startswith("--nnodes 2 --node-rank 1 --nproc-per-node gpu --master-addr first")
    assert started.endswith("-m functrain_recipes shrink --preset published --shard\n")


def test_a_replaced_gradient_is_each_methods_formula(example, short_text):
    found = example("own_gradient.py")
    assert all(losses[-1] < losses[0] - 0.5 for losses in found["losses"].values())
    x, rows = torch.tensor([3.0, 4.0]), torch.tensor([[0.0, 0.0], [3.0, 4.5]])

    def moved(gradient, batch, donate):
        step = ft.make_step(
            lambda x, b, key: ((x - b).square().sum() / 2, len(b)), ft.optim.sgd(1.0), gradient=gradient
        )
        return x - step(step.init(x.clone()), batch, donate=donate)[0].params

    for donate in (False, True):
        assert_close(moved(found["sam"](5.0), rows[:1], donate), 2 * x, 1e-6)
        assert_close(moved(found["clipped_and_noised"](1.0, 0.0), rows, donate), torch.tensor([0.3, 0.15]), 1e-6)
        assert_close(moved(found["line_search"]([0.5, 1.5, 1.9]), rows[:1], donate), 1.5 * x, 1e-6)


def test_a_convolutional_network_is_pruned_with_its_batch_norm(example):
    found = example("prune_a_convnet.py")
    assert found["end"].buffers["4.running_var"].shape == (12,) and found["module"][3].weight.shape == (12, 12, 3, 3)
    assert found["right"].float().mean() > 0.9


@needs_llama_cpp
def test_the_showcase_ends_in_a_file_of_its_size_that_llama_cpp_serves(tmp_path):
    wide = ft.models.SIZES["tiny-llama"] | {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 256}
    ft.save(tmp_path / "model", ft.load(wide))
    words = f"--model {tmp_path}/model --out {tmp_path}/run --records 20 --parameters 80% --steps 2 --size 90KB"
    words += " --requests 2"
    command = [sys.executable, EXAMPLES / "showcase.py", *words.split()]
    for _ in ("from the start", "resumed"):
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr
    assert "Quantizing matrices" not in done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()[-5:]]
    assert [row[0] for row in rows[:3]] == ["Tuned", "Pruned", "Quantized"] and all(int(row[3]) for row in rows)
    assert (tmp_path / "run/small/model.gguf").stat().st_size <= 90_000 < (tmp_path / "run/pruned.gguf").stat().st_size


def test_the_showcase_names_the_command_that_installs_llama_cpp():
    done = subprocess.run([sys.executable, EXAMPLES / "showcase.py"], capture_output=True, text=True, env={"PATH": ""})
    assert done.returncode and "Install it with: micromamba" in done.stderr
