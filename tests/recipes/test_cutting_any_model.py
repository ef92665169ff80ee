"""`shrink` and `prune-train` on models that the decoder does not compute."""

import pytest
import torch

import functrain as ft
from helpers import assert_close, assert_same_bits, plan_of, read_json, rows_of, tokens, untimed
from wrapped_families import published, stock

SHORT = "--length 24 --batch-size 2 --eval-windows 2 --calib-size 4"


def assert_transformers_agrees(folder):
    bundle = ft.load(folder)
    module = stock(folder)
    assert_close(module(input_ids=tokens()).logits, bundle.model.apply(bundle.params, tokens()), 1e-4)
    return module.config.get_text_config()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        (
            "gemma4",
            "--target-layers 3 --sparsity 0.5 --teacher self",
            {"num_hidden_layers": 3, "intermediate_size": 64},
        ),
        (
            "granitemoehybrid",
            "--target-experts 2 --target-layers 2 --max-parameters 36%",
            {"num_hidden_layers": 2, "num_local_experts": 2, "intermediate_size": 32},
        ),
    ],
)
def test_shots_resume_to_the_same_bits(cli, corpus, tmp_path, family, flags, expected):
    folder = published(family, tmp_path / "base")
    training = "-k 3 --prune-tokens 432 --steps 2 --lr 1e-3 --no-keep-best"
    arguments = ("shrink --model", folder, "--data", corpus, SHORT, training, flags, "--out")
    cli(*arguments, tmp_path / "whole")
    for stop in (3, 6):  # in the second shot, and in the third
        cli(*arguments, tmp_path / "broken", f"--stop-at {stop}")
    between = ft.load_checkpoint(tmp_path / "broken").bundle
    assert len(between.model.blocks) == expected["num_hidden_layers"]
    cli(*arguments, tmp_path / "broken")

    assert untimed(rows_of(tmp_path / "broken")) == untimed(rows_of(tmp_path / "whole"))
    assert_same_bits(ft.load(tmp_path / "broken").params, ft.load(tmp_path / "whole").params)
    config = assert_transformers_agrees(tmp_path / "whole" / "model")
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_paged_cut_by_layer_is_that_in_memory(cli, corpus, tmp_path, monkeypatch):
    folder = published("lfm2", tmp_path / "base")
    flags = "-k 1 --mode prune --max-parameters 60% --widths-by-layer --target-layers 3"
    arguments = ("shrink --model", folder, "--data", corpus, SHORT, flags, "--out")
    cli(*arguments, tmp_path / "held")
    monkeypatch.setattr("functrain_recipes.options.model.LEAST_PAGED", 0)
    cli(*arguments, tmp_path / "paged")
    smaller = ft.load(tmp_path / "paged")
    assert_same_bits(smaller.params, ft.load(tmp_path / "held").params)
    assert_transformers_agrees(tmp_path / "paged" / "model")
    summary = read_json(tmp_path / "paged" / "summary.json")
    assert summary["parameters"] == ft.tree.size(smaller.params) <= 0.6 * summary["before"]["parameters"]
    assert summary["stored_parameters"] == stock(tmp_path / "paged" / "model").num_parameters()


def test_a_dry_run_leaves_the_heads_alone_and_a_target_for_them_is_refused(cli, refused, tmp_path):
    arguments = ("--model", published("qwen3_5", tmp_path / "base"), "--out", tmp_path / "run", "--dry-run")
    rows, _ = plan_of(cli("shrink", *arguments, "--sparsity 0.5 -k 2").out)
    assert [int(row["MLP"]) for row in rows] == [128, 96, 64, 64]
    for flags in ("shrink --target-mha-dim 64", "shrink --target-kv-heads 1", "prune-train --residual-sparsity 0.1"):
        assert "finds only MLPs, experts and whole blocks. These can: mlp." in refused(flags, *arguments)
    rows, _ = plan_of(cli("prune-train", *arguments).out)
    assert [int(row["MLP"]) for row in rows] == [128, 64]


@pytest.mark.parametrize(("family", "expected"), [("gpt_oss", [4, 4, 2, 2]), ("ministral3", [4, 3, 2, 2])])
def test_shots_remove_whole_periods_of_blocks(cli, tmp_path, family, expected):
    arguments = ("--model", published(family, tmp_path / "base"), "--wrap --out", tmp_path / "run", "--dry-run")
    rows, _ = plan_of(cli("shrink", *arguments, "--target-layers 2 -k 2").out)
    assert [int(row["blocks"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("family", "flags"),
    [("lfm2", ""), pytest.param("granitemoehybrid", "--no-repair --neuron-prune-steps 1", marks=pytest.mark.slow)],
)
def test_prune_train_removes_neurons_and_resumes(cli, corpus, tmp_path, family, flags):
    folder = published(family, tmp_path / "base")
    arguments = ("prune-train --model", folder, "--data", corpus, SHORT, "--steps 6 --save-mask", flags, "--out")
    cli(*arguments, tmp_path / "whole")
    cli(*arguments, tmp_path / "broken", "--stop-at 2")
    cli(*arguments, tmp_path / "broken")
    smaller = ft.load(tmp_path / "whole")
    assert_same_bits(ft.load(tmp_path / "broken").params, smaller.params)
    assert_transformers_agrees(tmp_path / "whole" / "model")

    def neurons(bundle):
        return sum(ft.axes.sizes(bundle.axes, bundle.params)[axis] for axis in bundle.axes.of_kind("mlp"))

    assert 2 * neurons(smaller) == neurons(ft.load(folder))
    masks = torch.load(tmp_path / "whole" / "mask.pt")
    assert sum(int(mask.sum()) for mask in masks.values()) == ft.tree.size(smaller.params)
    assert all(stock(folder).state_dict()[key].shape == masks[key].shape for key in list(masks)[:12])
