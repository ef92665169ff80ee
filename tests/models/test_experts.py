"""Mixtures of experts, against transformers and against what a change really does."""

import logging
from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import CONFIGS, MIXTURES, assert_close, batch, bundle_of, read_json, rows_of, stock, tokens

WINDOWS, UNSEEN = [batch(seed, length=32) for seed in range(8)], [batch(99, rows=16, length=32)]


def kl(base, other, windows=UNSEEN):
    return ft.evaluate.Reference(base.model, base.params, windows).compared(other.model, other.params)["kl"]


@pytest.mark.parametrize("family", MIXTURES)
def test_the_balance_loss_of_a_sequence_and_its_gradient_are_transformers(family, tmp_path):
    ft.save(tmp_path, base := bundle_of(family))
    theirs, rows = stock(tmp_path), batch()
    each = [theirs(row[None], output_router_logits=True).aux_loss for row in rows["inputs"]]
    (expected := sum(each) * 12).backward()

    def penalty(params):
        with_it, without = (ft.losses.next_token(base.model, balance=x)(params, rows)[0] for x in (1.0, 0.0))
        return with_it - without, ()

    slopes = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in theirs.named_parameters()}
    for first_order in (False, True):
        found, _, grads = ft.autodiff.value_and_grad(penalty, base.params, first_order=first_order)
        assert_close((found, grads), (expected, ft.models.from_stock_weights(base.model, slopes)), 1e-4)


@pytest.mark.parametrize("remat", [False, True])
def test_balance_and_loads_do_not_depend_on_padding_or_micro_batches(remat):
    base, rows = bundle_of("granitemoe", torch.float64, remat=remat), batch()
    rows["weights"][::2, 5:] = 0
    objective, probes = ft.losses.next_token(base.model, balance=0.5), {"load": ft.probes.expert_load(base.model)}
    steps = [ft.make_step(objective, ft.optim.sgd(0.1), probes=probes, micro_batch_size=size) for size in (None, 3)]
    pure = steps[0](steps[0].init(base.params), rows)
    assert_close(steps[1](steps[1].init(ft.tree.map(torch.clone, base.params)), rows, donate=True), pure, 1e-7)
    assert sum(pure[1][f"load/blocks.1/{expert}"] for expert in range(5)) == pytest.approx(3)


def test_the_balance_loss_evens_the_load(cli, corpus, tmp_path):
    highest = []
    for weight in (0, 1):
        words = "pretrain --model tiny-mixtral --steps 30 --lr 0.01 --length 32 --probes expert_load@30 --data"
        cli(words, corpus, "--balance-weight", weight, "--out", tmp_path / str(weight))
        highest.append(rows_of(tmp_path / str(weight))[-1]["load/balance_loss"])
    assert 1.99 < highest[1] < min(2.02, highest[0])


def test_the_formula_works_under_jvp_and_vmap_and_the_fast_path_runs_the_chosen_alone():
    base, ids, seen = bundle_of("granitemoe", torch.float64), tokens(), []

    def counting(params, name, x):
        seen.append(len(x) * name.endswith("down"))
        return ft.models.linear(params, name, x)

    logits = replace(base.model, linear=counting).apply(base.params, ids)
    assert sum(seen) == 2 * 3 * ids.numel()
    assert_close(torch.func.vmap(lambda row: base.model.apply(base.params, row[None])[0])(ids), logits)
    way = ft.tree.normal_like(ft.random.key(0), base.params)
    up, down = (base.model.apply(ft.tree.axpy(step, way, base.params), ids) for step in (1e-7, -1e-7))
    assert_close(
        torch.func.jvp(lambda x: base.model.apply(x, ids), (base.params,), (way,))[1], (up - down) / 2e-7, 1e-5
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe-mixed"])
def test_an_experts_score_predicts_the_kl_of_removing_it(family):
    base = bundle_of(family)
    base.params["blocks.1.down.weight"].view(4, -1).mul_(torch.tensor([0.02, 0.05, 0.1, 0.2])[:, None])
    windows = [batch(seed, rows=32, length=32) for seed in range(4)]
    predicted = ft.prune.fisher(base.model, base.params, windows)["experts.1"] / (2 * 4 * 32 * 32)
    others = [{"experts.1": torch.tensor([e for e in range(4) if e != gone])} for gone in range(4)]
    real = [kl(base, replace(base, params=ft.axes.take(base.axes, base.params, own)), windows) for own in others]
    assert predicted.tolist() == pytest.approx(real, rel=0.25 if family == "mixtral" else 0.6)


def test_an_expert_whose_output_saturates_the_next_norm_stays():
    base = bundle_of("mixtral")
    base.params["blocks.1.down.weight"].view(4, -1)[0] *= 1e4
    assert ft.prune.fisher(base.model, base.params, WINDOWS)["experts.1"].argmin() == 0
    found = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(experts=3), repair=False)
    assert torch.equal(*(own.params["blocks.1.router.weight"][0] for own in (base, found)))


@pytest.mark.parametrize("score", ["fisher", "acts", "taylor", "magnitude"])
def test_each_expert_keeps_its_own_neurons_and_the_idle_expert_goes(score):
    base = bundle_of("granitemoe")
    for layer in range(2):
        gate, up, down = (base.params[f"blocks.{layer}.{name}.weight"] for name in ("gate", "up", "down"))
        for expert in range(5):
            dead = slice(None) if expert == layer else slice(8 * expert, 8 * expert + 16)
            gate.view(5, 48, 32)[expert, dead] = up.view(5, 48, 32)[expert, dead] = 0
            down.view(5, 32, 48)[expert, :, dead] = 0
    narrow = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(ft.prune.Widths(2, 2, 32)), score=score, repair=False)
    assert narrow.params["blocks.0.down.weight"].shape == (5 * 32, 32) and kl(base, narrow) < 1e-6
    fewer = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(experts=4), score=score, repair=False)
    for layer in range(2):
        assert fewer.params[f"blocks.{layer}.down.weight"].view(4, -1).any(1).all()


@pytest.mark.parametrize("experts, share", [(None, 0.95), (3, 0.99)], ids=["narrower", "fewer too"])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_refit_brings_a_cut_mixture_nearer_and_transformers_loads_it(family, experts, share, tmp_path):
    base, goal = bundle_of(family), ft.prune.Goal(ft.prune.Widths(2, 2, 24), experts=experts)
    plain, refitted = (ft.prune.shrink(base, WINDOWS, goal, repair=repair) for repair in (False, True))
    assert kl(base, refitted) < share * kl(base, plain)
    ft.save(tmp_path, refitted)
    assert_close(stock(tmp_path)(tokens()).logits, refitted.model.apply(refitted.params, tokens()), 1e-4)


def test_removing_experts_leaves_the_other_weights_as_they_are():
    base = bundle_of("granitemoe")
    found = (ft.prune.shrink(base, WINDOWS, ft.prune.Goal(experts=3), repair=repair) for repair in (False, True))
    assert_close(*(own.params for own in found), 0)


@pytest.mark.parametrize("cheap", ["experts", "neurons"])
def test_a_size_is_reached_where_that_costs_less(cheap):
    base = bundle_of(CONFIGS["mixtral"] | {"intermediate_size": 64})
    for layer in range(2):
        down = base.params[f"blocks.{layer}.down.weight"].view(4, 32, 64)
        if cheap == "neurons":
            down[..., ::2] *= 1e-3
        else:  # any expert can stand in for any other
            for name in ("gate", "up", "down"):
                own = base.params[f"blocks.{layer}.{name}.weight"].view(4, -1)
                own[1:] = own[0]
    limit = ft.tree.size(base.params) - 2 * 4 * 3 * 32 * 32
    found = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(parameters=limit), repair=False)
    assert found.params["blocks.1.down.weight"].shape == ((2 * 32, 64) if cheap == "experts" else (4 * 32, 32))
    assert kl(base, found) < 1e-4


def test_an_expert_that_saw_no_token_is_counted_and_not_taken_for_dead(caplog):
    base = bundle_of(CONFIGS["mixtral"] | {"num_local_experts": 16})
    with caplog.at_level(logging.INFO, "functrain"):
        sparse = ft.passes.run(base, [batch(rows=1, length=4)], [ft.passes.sparsify("2:4", "sparsegpt")])
    assert "32 of 32 experts saw fewer" in caplog.text and "blocks.0.router.weight" not in sparse.masks
    assert ((sparse.params["blocks.1.down.weight"] != 0).view(16, -1).float().mean(1) == 0.5).all()


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("tiny-mixtral", "--target-experts 1", "from 2, which is how many a token is sent to, to the present 4"),
        ("tiny-llama", "--target-experts 2", "no experts"),
        ("tiny-mixtral", "--max-parameters 80% --widths-by-layer", "differ by layer"),
        (
            "tiny-olmo2",
            "--sparsity 0.5",
            "one norm spans all heads, and would change with them. Use --target-mlp-dim",
        ),
    ],
)
def test_a_cut_that_no_config_holds_is_refused_before_any_work(model, flags, said, refused, tmp_path):
    assert said in refused("shrink --model", model, flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_removing_blocks_keeps_the_order_of_their_kinds(tmp_path):
    base = bundle_of(CONFIGS["gemma3_text"] | {"num_hidden_layers": 6})
    for name in ("attention_post_norm", "mlp_post_norm"):
        for layer in (1, 2):
            base.params[f"blocks.{layer}.{name}.weight"] *= 1e-4
    found = ft.prune.shrink(base, WINDOWS, ft.prune.Goal(layers=4), repair=False)
    ft.save(tmp_path, found)
    assert_close(stock(tmp_path)(tokens()).logits, base.model.apply(base.params, tokens()), 0.01)


def test_the_text_model_of_a_gemma_that_sees_is_taken(tmp_path, caplog):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Gemma3Config(text_config=dict(ft.models.SIZES["tiny-gemma3"]), vision_config=tower, mm_tokens_per_image=4)
    (theirs := Gemma3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path / "sees")
    with caplog.at_level(logging.INFO, "functrain"):
        ft.save(tmp_path / "text", ft.load(tmp_path / "sees"))
    assert "vision tower" in caplog.text
    assert_close(stock(tmp_path / "text")(tokens()).logits, theirs(tokens()).logits, 1e-5)

    from peft import PeftModel

    base = ft.load(tmp_path / "sees")
    tuned = ft.overlays.lora(base, 2)
    tuned.params.update({name: x + 0.3 for name, x in tuned.params.items() if name.endswith("lora_b")})
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(tmp_path / "sees"))
    expected, again = tuned.model.apply(tuned.params, tokens()), ft.load(tmp_path / "adapter")
    assert not torch.allclose(expected, base.model.apply(base.params, tokens()), atol=1e-2)
    assert_close(PeftModel.from_pretrained(theirs, tmp_path / "adapter")(tokens()).logits, expected, 1e-4)
    assert_close(again.model.apply(again.params, tokens()), expected, 1e-4)


def test_no_method_masks_a_router():
    params, router = ft.load("tiny-mixtral").params, "blocks.0.router.weight"
    assert router not in ft.sparse.random_masks(params, 0.9)
    for scope in ("matrix", "global"):
        found = ft.sparse.prune_smallest(params, {}, 0.9, scope=scope)
        assert found[router].all() and not found["blocks.0.up.weight"].all()


def test_the_adapter_of_a_mixture_whose_folder_is_padded(cli, corpus, tmp_path):
    from peft import PeftModel

    flags = "--residual-sparsity 0.3 --steps 2 --length 16 --calib-size 4 --eval-windows 2"
    cli("prune-train --model tiny-granitemoe", flags, "--data", corpus, "--out", tmp_path / "run")
    tuned = ft.overlays.lora(ft.load(base := tmp_path / "run/model"), 2)
    tuned.params.update({name: x + 0.1 for name, x in tuned.params.items() if name.endswith("lora_b")})
    ft.io.save_adapter(tmp_path / "adapter", tuned, str(base))
    found = PeftModel.from_pretrained(stock(base), tmp_path / "adapter")(tokens()).logits
    assert_close(found, tuned.model.apply(tuned.params, tokens()), 1e-4)


@pytest.mark.parametrize("family", MIXTURES)
def test_a_masked_expert_is_never_chosen(family):
    base = bundle_of(family)
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.sgd(0.1), axes=base.axes)
    masked = ft.prune.cut(base.axes, step.init(base.params), [("experts.1", 0)]).params
    kept = torch.arange(1, base.model.config.mixture.experts)
    sliced = ft.axes.take(base.axes, base.params, {"experts.1": kept})
    assert_close(base.model.apply(masked, tokens()), base.model.apply(sliced, tokens()), 1e-5)


def test_a_later_expert_makes_up_for_what_a_pass_took_from_an_earlier_one():
    """Two equal experts share every token evenly, so the second can do the work of both."""
    base, refit = bundle_of(CONFIGS["mixtral"] | {"num_local_experts": 2}, torch.float64), ft.passes.refit(ridge=1e-9)
    for name in (f"blocks.{i}.{own}.weight" for i in (0, 1) for own in ("router", "gate", "up", "down")):
        base.params[name] = base.params[name].chunk(2)[0].repeat(2, 1)

    def apply(site):
        if site.expert is None or site.matrices != (site.branch.writer,):
            return site
        return refit.apply(site) if site.expert else site.with_weight(0 * site.weight)

    found = ft.passes.run(base, WINDOWS, [refit._replace(apply=apply)])
    assert not found.params["blocks.1.down.weight"].chunk(2)[0].any() and kl(base, found) < 1e-8


@pytest.mark.parametrize(
    "kept",
    [
        {"residual": 20},
        {"group.0": 1, "group.1": 1},
        {"kv_heads.0": 1, "kv_heads.1": 1, "residual": 20},
        {"kv_heads.0": 1, "kv_heads.1": 1, "residual": 12},
    ],
)
def test_a_granite_mixtures_heads_fill_its_width_since_vllm_ignores_head_dim(kept, tmp_path):
    base = bundle_of("granitemoe")
    indices = {axis: torch.arange(size) for axis, size in kept.items()}
    small = replace(base, params=ft.axes.take(base.axes, base.params, indices))
    ft.save(tmp_path, small)
    config = read_json(tmp_path / "config.json")
    assert config["hidden_size"] == config["num_attention_heads"] * config["head_dim"] <= 32
    expected = small.model.apply(small.params, tokens())
    assert_close(stock(tmp_path)(tokens()).logits, expected, 1e-4)
    loaded = ft.load(tmp_path)
    assert ft.tree.size(loaded.params) == ft.tree.size(small.params)
    assert_close(loaded.model.apply(loaded.params, tokens()), expected, 1e-4)
