"""Fisher scores against transformers, the choice of a shape against all shapes, and refits between steps."""

import itertools
from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain.methods._allocate import allocate
from functrain.prune import Goal, Widths
from helpers import (
    CONFIGS,
    FAMILIES,
    OWN_CONFIGS,
    assert_close,
    assert_same_bits,
    batch,
    bundle_of,
    copy,
    stock,
    tokens,
)

WINDOWS = [batch(seed, 4, 30) for seed in range(4)]
WIDE = {
    "num_hidden_layers": 3,
    "n_layer": 3,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "hidden_size": 64,
    "n_embd": 64,
    "head_dim": 16,
}


def wide(family):
    config = (CONFIGS | OWN_CONFIGS)[family]
    wide = WIDE | {"shared_intermediate_size": WIDE["intermediate_size"]}
    return bundle_of(config | {name: x for name, x in wide.items() if name in config or name == "head_dim"})


def kl(base, found):
    return ft.evaluate.Reference(base.model, base.params, [batch(99, 16, 30)]).compared(found.model, found.params)["kl"]


def test_fisher_is_the_squared_gradient_of_a_gate_on_each_token_in_transformers(tmp_path):
    base, data = bundle_of("llama"), batch()
    ft.save(tmp_path, base)
    theirs, seen = stock(tmp_path), {}

    def watch(name, x):
        x.retain_grad()
        seen[name] = x

    for name, module in theirs.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            module.register_forward_pre_hook(lambda module, args, name=name: watch(name, args[0]))
        elif name.endswith("norm"):
            module.register_forward_hook(lambda module, args, output, name=name: watch(name, output))
    logits, draws = theirs(data["inputs"]).logits, ft.random.uniform(ft.random.key(3), (4, 12))
    labels = (logits.softmax(-1).cumsum(-1) < draws[..., None]).sum(-1)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").backward()
    neurons, heads = (
        (seen[name] * seen[name].grad).flatten(0, 1)
        for name in ("model.layers.1.mlp.down_proj", "model.layers.1.self_attn.o_proj")
    )
    norms = [x for name, x in seen.items() if name.endswith("norm")]

    halves = [{name: leaf[rows] for name, leaf in data.items()} for rows in (slice(0, 1), slice(1, 4))]
    found = ft.prune.fisher(base.model, base.params, halves, key=3)
    assert_close(found["mlp.1"], neurons.square().sum(0), 1e-3)
    assert_close(found["heads.1"], heads.view(48, 2, 2, 8).sum(3).square().sum(0), 1e-3)
    assert_close(found["blocks"][1], (neurons.sum(1) + heads.sum(1)).square().sum(), 1e-3)
    assert_close(found["residual"], sum(x.square().sum((0, 1)) * x.grad.square().sum((0, 1)) for x in norms), 1e-3)


@pytest.mark.parametrize("share", [0.9, 0.6, 0.42])
@pytest.mark.parametrize("family", [*FAMILIES, "llama-biased"])
def test_10_the_folder_meets_the_limit_and_computes_what_was_in_memory(family, share, tmp_path):
    base = wide(family)
    limit, before = int(share * ft.tree.size(base.params)), copy(base.params)
    # Where layers differ in kind or have experts, the depth is not chosen.
    layers = 1 if share < 0.5 and (base.model.config.pattern or base.model.routers) else None
    found = ft.prune.shrink(base, WINDOWS, Goal(layers=layers, parameters=limit))
    assert_same_bits(base.params, before)
    ft.save(tmp_path, found)
    expected, widths = found.model.apply(found.params, tokens()), Widths.of(found.axes, found.params)
    assert widths.mlp % 32 == widths.heads * 16 % 32 == 0
    again = ft.load(tmp_path)
    assert_close(again.model.apply(again.params, tokens()), expected, 1e-5)
    assert 0.75 * limit < ft.prune.count_parameters(found.model, found.params, padded=True) <= limit
    if family in CONFIGS:
        assert stock(tmp_path).num_parameters() == ft.prune.count_parameters(found.model, found.params, padded=True)
        assert_close(stock(tmp_path)(tokens()).logits, expected, 1e-4)


@pytest.mark.parametrize("limit", [110_000, 80_000, 50_000])
def test_the_shape_with_like_layers_is_the_best_of_all(limit):
    base = wide("llama")
    scores = ft.prune.fisher(base.model, base.params, WINDOWS)
    worth = [max(scores["blocks"][i], scores[f"mlp.{i}"].sum() + scores[f"heads.{i}"].sum()) for i in range(3)]

    def cost(kv, group, mlp, removed):
        def of_layer(i):
            heads = scores[f"heads.{i}"]
            kept = heads[heads.sum(1).topk(kv).indices].topk(group).values.sum()
            return heads.sum() - kept + scores[f"mlp.{i}"].topk(128 - mlp, largest=False).values.sum()

        size = 256 * 64 + 64 + (3 - len(removed)) * 64 * (2 + 3 * mlp + 2 * 16 * kv * (group + 1))
        return sum(worth[i] if i in removed else of_layer(i) for i in range(3)) if size <= limit else torch.inf

    subsets = [list(own) for count in range(3) for own in itertools.combinations(range(3), count)]
    shapes = [(*own, m, r) for own in ((2, 2), (2, 1), (1, 2)) for m in (32, 64, 96, 128) for r in subsets]
    found = allocate(base.model, base.params, Goal(parameters=limit), scores)
    assert (*(found.widths[f"{kind}.0"] for kind in Widths._fields), found.removed) == min(
        shapes, key=lambda x: cost(*x)
    )


def test_widths_by_layer_take_first_from_where_nothing_is_lost():
    base = wide("llama")
    base.params["blocks.1.down.weight"][:, 32:] = 0
    base.params["blocks.2.o.weight"][:, :32] = 0
    limit = ft.tree.size(base.params) - 96 * 3 * 64 - 96 * 64
    found = ft.prune.shrink(base, WINDOWS, Goal(parameters=limit, by_layer=True))
    size_of = ft.axes.sizes(found.axes, found.params)
    assert [size_of[f"mlp.{i}"] for i in range(3)] == [128, 32, 128] and size_of["kv_heads.2"] == 1
    assert ft.tree.size(found.params) == limit and kl(base, found) < 1e-6
    assert kl(base, ft.prune.shrink(base, WINDOWS, Goal(parameters=limit))) > 1e-3


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("gemma3_text", "smollm3")])
def test_the_block_that_adds_nothing_is_removed(family, tmp_path):
    base = wide(family)
    params = {k: 0 * x if k.startswith(("blocks.1.o.", "blocks.1.down.")) else x for k, x in base.params.items()}
    base = replace(base, params=params, frozen=("blocks.1.q.weight", "blocks.2.k.weight"))
    found = ft.prune.shrink(base, WINDOWS, Goal(layers=2))
    ft.save(tmp_path, found)
    assert (
        found.model.config.layers == 2 and found.frozen == ("blocks.1.k.weight",) and kl(base, ft.load(tmp_path)) < 1e-6
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_drift_and_the_refit_each_help(family):
    base, goal = wide(family), Goal(Widths(4, 4, 64))
    windows = [batch(seed, 16, 30) for seed in range(6)]
    found = [kl(base, ft.prune.shrink(base, windows, goal, **how)) for how in ({}, {"drift": False}, {"repair": False})]
    assert found == sorted(found)


def test_after_a_cut_of_heads_first_tokens_that_began_no_window_are_refitted_too(monkeypatch):
    base, goal, firsts = wide("llama"), Goal(Widths(2, 1, 128)), [ft.losses.token_batch(tokens(256, 2, seed=5))]
    windows, judge = [batch(seed, 8, 60) for seed in range(4)], ft.evaluate.Reference(base.model, base.params, firsts)
    found = ft.prune.shrink(base, windows, goal)
    monkeypatch.setattr("functrain.methods._shrink._first_tokens", lambda windows: [])
    without = ft.prune.shrink(base, windows, goal)
    assert judge.compared(found.model, found.params)["kl"] < 0.9 * judge.compared(without.model, without.params)["kl"]


def stepped(base, plans, steps=1, **how):
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-4), axes=base.axes)
    edit = ft.prune.gradual(base.axes, plans, score="fisher", calibration=(base.model, WINDOWS), donate=True, **how)
    return list(ft.loop(step, step.init(base.params), ft.data.from_batches(WINDOWS), steps, edit=edit))[-1].state


@pytest.mark.parametrize("family", ["llama", "llama3-untied", "qwen3", "connectome_gpt"])
def test_a_refit_between_steps_covers_the_residual_width_and_carries_the_moments(family):
    base = bundle_of(family)
    plans = [ft.prune.plan(base.axes, base.params, kind, 0.25, steps=2) for kind in ("mlp", "residual")]
    plain, found = stepped(base, plans), stepped(base, plans, refit=ft.passes.refit())
    assert found.params["embed.weight"].shape[1] == 24
    assert_same_bits((found.opt, found.masks), (plain.opt, plain.masks))
    assert kl(base, base.at(found)) < 0.9 * kl(base, base.at(plain))
    head = "final_norm.weight" if base.model.config.tied else "head.weight"
    without = base.at(found._replace(params=found.params | {head: plain.params[head]}))
    assert kl(base, base.at(found)) < kl(base, without)


def test_a_refit_follows_each_of_several_cuts():
    base = bundle_of("llama")
    plans = [ft.prune.plan(base.axes, base.params, kind, 0.25, steps=8, interval=2) for kind in ("mlp", "residual")]
    plain, found = (stepped(base, plans, 5, refit=refit) for refit in (None, ft.passes.refit()))
    assert ft.tree.size(found.params) == ft.tree.size(plain.params) and kl(base, base.at(found)) < kl(
        base, base.at(plain)
    )
    with pytest.raises(ft.InputError, match=r"fisher score needs .* Give `calibration`"):
        ft.prune.gradual(base.axes, plans, score="fisher")
