"""One shot of structured pruning, against transformers with hooks and against closed forms."""

from dataclasses import replace

import pytest
import torch

import functrain as ft
from functrain.prune import Goal, Widths
from helpers import CONFIGS, FAMILIES, assert_close, assert_same_bits, batch, bundle_of, copy, stock, tokens

GROUPED = CONFIGS["llama"] | {"num_attention_heads": 8, "num_key_value_heads": 2}
WINDOWS = [batch(0), batch(1)]


def narrowed(base, widths, score="acts", repair=True):
    """Return the model after a cut with a local refit, and the places of the channels that stay, by axis."""
    kept = {}
    settings = {"score": score, "repair": repair, "drift": False, "ridge": 0.01}
    small = ft.prune.shrink(base, WINDOWS, Goal(widths), on_block=lambda count, notes: kept.update(notes), **settings)
    return small, kept


def test_the_published_widths_and_steps():
    now = Widths(32, 1, 11008)
    tables = {
        (2048, 3072): ("30 28 26 24 22 20 18 16", "10016 9024 8032 7040 6048 5056 4064 3072"),
        (768, 1536): ("29 26 23 20 17 14 10 6", "9824 8640 7456 6272 5088 3904 2720 1536"),
    }
    for (attention, mlp), expected in tables.items():
        shots = ft.prune.shots(now, ft.prune.target_widths(now, 128, attention=attention, mlp=mlp), 128, 8, 10**9)
        assert tuple(" ".join(str(getattr(s.widths, name)) for s in shots) for name in ("heads", "mlp")) == expected
    assert [shot.tokens // (64 * 4096) for shot in shots] == [238, 306, 374, 442, 510, 579, 647, 715]
    assert [shot.lr_factor for shot in shots] == [i / 4 for i in range(1, 9)]
    target = shots[-1].widths
    assert ft.prune.shots(now, target, 128, 1, 100) == [(target, 0, 1)]
    assert ft.prune.shots(now, target, 128, 2, 100) == [(Widths(19, 1, 6272), 50, 1), (target, 0, 1)]


def test_layouts_of_grouped_heads():
    now = Widths(8, 4, 100)
    assert ft.prune.target_widths(now, 128, attention=2048) == (8, 2, 100)
    assert ft.prune.target_widths(now, 128, attention=2048, kv_heads=4) == (4, 4, 100)
    assert ft.prune.target_widths(now, 128, sparsity=0.29, mlp=90) == (8, 3, 90)
    assert [shot.widths[:2] for shot in ft.prune.shots(now, Widths(5, 2, 100), 128, 3)] == [(7, 4), (5, 4), (5, 2)]
    with pytest.raises(ft.InputError, match="nearest widths are: 1280, 1536"):
        ft.prune.target_widths(now, 128, attention=11 * 128)


def masked(base, params, kept):
    """The same model with zeros in place of the removed channels' columns."""
    params = dict(params)
    for axis, channels in kept.items():
        name = f"blocks.{axis.partition('.')[2]}.{'down' if 'mlp' in axis else 'o'}.weight"
        by_expert = zip(params[name].chunk(len(each := torch.atleast_2d(channels))), each, strict=True)
        params[name] = torch.cat([torch.zeros_like(x).index_copy(1, own, x[:, own]) for x, own in by_expert])
    return params


@pytest.mark.parametrize("score", ["acts", "taylor", "magnitude", "random"])
@pytest.mark.parametrize("family", FAMILIES)
def test_6_masked_shrunk_and_exported_logits_are_the_same(family, score, tmp_path):
    base = bundle_of(family)
    now, before = Widths.of(base.axes, base.params), copy(base.params)
    target = now._replace(mlp=20) if family == "olmo2" else Widths(1, 1, 20) if now.group > 1 else Widths(3, 1, 20)
    found, kept = narrowed(base, target, score, repair=False)
    assert_same_bits(base.params, before)
    assert Widths.of(base.axes, found.params) == target
    expected = base.model.apply(masked(base, base.params, kept), tokens())
    assert_close(base.model.apply(found.params, tokens()), expected, 2e-5)
    ft.save(tmp_path, found)
    assert_same_bits(ft.load(tmp_path).params, found.params)
    if family in CONFIGS:
        assert_close(stock(tmp_path)(tokens()).logits, expected, 2e-5)


def inputs_of(theirs, layer, ids):
    seen = []
    hook = layer.register_forward_pre_hook(lambda module, args: seen.append(args[0].detach().flatten(0, -2)))
    theirs(ids)
    hook.remove()
    return seen[0]


@pytest.mark.parametrize("target", [Widths(2, 3, 30), Widths(1, 4, 30), Widths(1, 2, 48)])
@pytest.mark.parametrize("repair", [False, True])
def test_acts_and_repair_match_a_walk_over_the_transformers_model(target, repair, tmp_path):
    base = bundle_of(GROUPED)
    ft.save(tmp_path, base)
    theirs, ids = stock(tmp_path).requires_grad_(False), torch.cat([window["inputs"] for window in WINDOWS])
    for layer in (part for block in theirs.model.layers for part in (block.self_attn.o_proj, block.mlp.down_proj)):
        x = inputs_of(theirs, layer, ids).double()
        scores = x.norm(dim=0)
        if len(scores) == 48:
            kept = sorted(scores.topk(target.mlp).indices.tolist())
        else:
            heads = (scores.view(8, 4).mean(1) + 10 / 4 * scores.view(8, 4).amax(1)).view(2, 4)
            groups = heads.sum(1).topk(target.kv_heads).indices.tolist()
            chosen = [4 * g + h for g in groups for h in heads[g].topk(target.group).indices.tolist()]
            kept = sorted(4 * head + entry for head in chosen for entry in range(4))
        gone, weight, gram = [j for j in range(len(scores)) if j not in kept], layer.weight.double(), x.T @ x
        damped = gram[kept][:, kept] + 0.01 * gram.diagonal().median() * torch.eye(len(kept))
        layer.weight[:, kept] += repair * (weight[:, gone] @ gram[gone][:, kept] @ damped.inverse()).float()
        layer.weight[:, gone] = 0
    found, _ = narrowed(base, target, repair=repair)
    assert_close(base.model.apply(found.params, tokens(seed=9)), theirs(tokens(seed=9)).logits, 2e-4)


def test_taylor_takes_absolute_gradients_sequence_by_sequence(tmp_path):
    base = bundle_of(GROUPED)
    ft.save(tmp_path, base)
    theirs = stock(tmp_path)
    attention, mlp, sums = theirs.model.layers[1].self_attn, theirs.model.layers[1].mlp, {}
    for row in tokens():
        theirs.zero_grad()
        theirs(row[None], labels=row[None]).loss.backward()
        for name, layer in (*attention.named_children(), *mlp.named_children()):
            if name.endswith("proj"):
                sums[name[:-5]] = sums.get(name[:-5], 0) + (layer.weight.grad * layer.weight.detach()).abs()
    shared = (sums["k"] + sums["v"]).sum(1).view(2, 1, 4) / 4
    with torch.no_grad():
        found = ft.prune.taylor(base.model, base.params, [batch()])
    assert_close(found["kv_heads.1"], (sums["q"].sum(1) + sums["o"].sum(0)).view(2, 4, 4) + shared, 1e-4)
    assert_close(found["mlp.1"], (sums["gate"] + sums["up"]).sum(1) + sums["down"].sum(0), 1e-4)
    with torch.inference_mode(), pytest.raises(ft.InputError, match="inference_mode"):
        ft.prune.taylor(base.model, base.params, [batch()])


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_sees_what_a_whole_forward_pass_does_without_the_padding(family):
    base, seen = bundle_of(family, torch.float64), {}

    def recording(params, name, x):
        if x.ndim == 3 or name.endswith("down"):  # the readers of a mixture count each token once
            seen[name] = torch.cat([seen.get(name, x.new_zeros(0)), x.flatten(0, -2)])
        return ft.models.linear(params, name, x)

    data = batch()
    data["weights"][0, 5:], data["weights"][1, :3] = 0, 0
    for rows in (data["inputs"][:1, :5], data["inputs"][1:]):
        replace(base.model, linear=recording).apply(base.params, rows)
    windows = ft.passes.Calibration(base.model, base.params, [data])
    for name, x in seen.items():
        assert_close(windows.statistics(base.params, name, gram=True).gram, x.T @ x)
    with pytest.raises(ft.InputError, match="only moves forward"):
        windows.statistics(base.params, "blocks.0.o", gram=False)


def repaired(weight, x):
    """The weights of an MLP's writer that sees `x`, once the last 4 of its 64 channels are gone."""
    base, seen = ft.load(CONFIGS["llama"] | {"intermediate_size": 64}), ft.passes.Statistics("down", gram=True)
    branch = base.model.layout[0].branches[1]
    seen.add(x)
    site = ft.passes.Site(base.model, base.params, {}, branch, (branch.writer,), weight, lambda: seen).with_weight(
        weight
    )
    return (
        ft.passes.refit(ridge=0.01, drift=False)
        .apply(ft.passes.narrow({"mlp": 60}, {"mlp.0": -torch.arange(64.0)}).apply(site))
        .weight
    )


def test_repair_survives_a_singular_gram_and_an_infinite_activation_is_named():
    x, weight = torch.randn(8, 64), torch.randn(32, 64)
    x[:, 0], x[:, 63] = 0, x[:, 1]
    new = repaired(weight, x)
    assert_close(x[:, :60] @ new.T, x @ weight.T, 0.05)
    assert_same_bits(repaired(weight, 0 * x), weight[:, :60])
    base = bundle_of("llama")
    base.params["blocks.1.up.weight"][0, 0] = torch.inf
    with pytest.raises(ft.InputError, match=r"blocks\.1\.down"):
        narrowed(base, Widths(2, 2, 40))


def test_a_narrower_layer_is_left_alone_and_masks_are_held():
    base = bundle_of("llama")
    params = ft.axes.take(base.axes, base.params, {"mlp.0": torch.arange(10)})
    masks = ft.sparse.prune_smallest(params, {}, 0.5)
    params = ft.masks.apply(None, masks, params)
    found, kept = narrowed(replace(base, params=params, masks=masks), Widths(2, 2, 30))
    assert list(kept) == ["mlp.1"] and found.params["blocks.0.down.weight"] is params["blocks.0.down.weight"]
    assert all(torch.equal(found.params[name] != 0, live) for name, live in found.masks.items())


@pytest.mark.parametrize("teacher_rows", [256, 258, 254])
@pytest.mark.parametrize("chunked", [False, True])
def test_distillation_is_kl_plus_the_next_token_loss_over_the_shared_ids(teacher_rows, chunked, monkeypatch):
    if chunked:
        monkeypatch.setattr("functrain.losses._cross_entropy.LOGITS_AT_ONCE", 4000)
    student = bundle_of("llama", torch.float64)
    teacher = bundle_of(CONFIGS["gpt2"] | {"vocab_size": teacher_rows}, torch.float64)
    data, shared = ft.losses.token_batch(tokens(vocab=250)), min(256, teacher_rows)
    data["weights"][0, 3:] = 0
    real = data["weights"] > 0

    def expected(params):
        logits, taught = (
            student.model.apply(params, data["inputs"]),
            teacher.model.apply(teacher.params, data["inputs"]),
        )
        p, q = (torch.distributions.Categorical(logits=x[real][:, :shared]) for x in (taught, logits))
        next_token = torch.nn.functional.cross_entropy(logits[real], data["targets"][real], reduction="sum")
        return 0.3 * torch.distributions.kl_divergence(p, q).sum() + 0.7 * next_token

    objective = ft.losses.distillation(student.model, teacher.model, teacher.params, 0.3)
    for first_order in (False, True):
        loss, _, grads = ft.autodiff.value_and_grad(
            lambda params: objective(params, data, None)[:2], student.params, first_order=first_order
        )
        assert_close((grads, loss), torch.func.grad_and_value(expected)(student.params))
