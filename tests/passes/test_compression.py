"""Sparsity and quantization in the library."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import functrain as ft
from functrain.passes import _obs, _rounding, _solver
from functrain.passes._statistics import Statistics
from helpers import (
    CONFIGS,
    FAMILIES,
    MIXTURES,
    REFERENCE,
    assert_close,
    assert_same_bits,
    batch,
    bundle_of,
    copy,
    read_json,
    stock,
    tokens,
)

WINDOWS = [batch(seed, 4, 40) for seed in range(3)]
TWO_OF_FOUR = ft.sparse.Pattern(2, 4)
PRESETS = ft.quant.format_names("modelopt")


def compressed(base, windows=WINDOWS, **settings):
    return ft.compress(base, windows, **settings)


def compressed_with_errors(base, **settings):
    errors = {}
    small = ft.compress(base, WINDOWS, on_block=lambda count, notes: errors.update(notes), **settings)
    return small, {name: float(error) for name, error in errors.items()}


def leaves(base):
    return [f"{name}.weight" for names in base.model.matrices for name in names]


def most_of_four(weight):
    return int((weight != 0).unflatten(1, (-1, 4)).sum(2).max())


def seen(x):
    found = Statistics("layer", gram=True, ranges=True)
    for part in x.split(100):
        found.add(part)
    return found


def inputs_of(base, windows):
    found = {}

    def spy(params, name, x):
        found.setdefault(name, []).append(x.flatten(0, 1))
        return base.model.linear(params, name, x)

    hidden = [replace(base.model, linear=spy).hidden(base.params, b["inputs"]).flatten(0, 1) for b in windows]
    return {name: torch.cat(parts) for name, parts in found.items()}, torch.cat(hidden)


@pytest.fixture(scope="module")
def layer():
    return {name: x.float() for name, x in load_file(REFERENCE / "layer.safetensors").items()}


def test_sparsegpt_matches_the_authors_code(layer):
    weight, expected = layer["weight"], layer["sparsegpt-2:4.weight"]
    factor = _solver.factored(seen(layer["inputs"]).gram).factor
    found, live = _obs.sparsegpt(weight, _obs.as_feedback(factor), TWO_OF_FOUR, torch.ones_like(weight).bool(), [16])
    assert torch.equal(live, expected != 0) and torch.equal(found != 0, live)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", PRESETS)
def test_the_formats_match_model_optimizer(layer, name):
    base, inputs, expected = (
        ft.load(CONFIGS["llama"] | {"hidden_size": 256}),
        seen(layer["inputs"]),
        layer[f"{name}.outputs"],
    )
    branch, up = base.model.layout[0].branches[1], "blocks.0.up"
    params = base.params | {f"{up}.weight": layer["weight"]}
    site = ft.passes.Site(base.model, params, {}, branch, (up,), layer["weight"], lambda: inputs)
    site = ft.passes.quantize(ft.quant.Format(name)).apply(site)
    found = site.model.linear(site.params, up, layer["inputs"] * site.params[f"{branch.norm}.weight"])
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("number, per, group", [("int4", "group", 48), ("int8", "row", 0)])
def test_gptq_is_optimal_brain_surgery_column_by_column(layer, number, per, group):
    weight, x = layer["weight"].double(), layer["inputs"].double()
    quantizer, live = ft.quant.Quantizer(number, per, group), TWO_OF_FOUR.choose(weight.abs())
    hessian, top = _solver.factored(x.T @ x), 2 ** (int(number[-1]) - 1) - 1
    found, _ = _rounding.round_left_to_right(weight * live, x.T @ x, quantizer, quantizer.fit(weight), live)
    expected, step = weight * live, weight.abs().amax(1) / top
    for j in range(256):
        if group and j % group == 0:
            step = (expected * live)[:, j : j + group].abs().amax(1) / top
        inverse = torch.linalg.inv((x.T @ x + hessian.damping * torch.eye(256))[j:, j:])
        final = (expected[:, j] / step).round().clamp(-top - 1, top) * step * live[:, j]
        expected[:, j:] -= torch.outer(expected[:, j] - final, inverse[0] / inverse[0, 0])
    assert_close(found, expected, 1e-7)


@pytest.mark.parametrize("method", ["sparse_magnitude", "wanda", "sparsegpt", "refit"])
@pytest.mark.parametrize("pattern, kept", [("1:4", 0.25), ("3:4", 0.75), ("4:8", 0.5), (0.75, 0.25)])
def test_patterns_give_exact_counts_inside_the_blocks_alone(method, pattern, kept):
    base = bundle_of(CONFIGS["llama-biased"] | {"intermediate_size": 144})
    before, found = copy(base.params), compressed(base, method=method, pattern=pattern)
    assert_same_bits(base.params, before)
    assert sorted(found.masks) == sorted(leaves(base))
    for name, leaf in found.params.items():
        if name not in found.masks:
            assert torch.equal(leaf, before[name])
            continue
        assert torch.equal(leaf != 0, found.masks[name]) and leaf.count_nonzero() == kept * leaf.numel()
        expected = ft.sparse.Pattern.parse(pattern)
        assert ft.sparse.find_pattern(leaf).of == expected.of


def test_a_width_that_the_pattern_does_not_divide_is_padded():
    """32 columns leave a last group of 4, which keeps 3 as the others do, and not all 4."""
    for method in ("sparse_magnitude", "refit"):
        live = compressed(bundle_of("llama"), method=method, pattern="3:7").masks["blocks.0.up.weight"]
        assert (live[:, :28].unflatten(1, (4, 7)).sum(2) == 3).all() and (live[:, 28:].sum(1) == 3).all()


def test_magnitude_and_wanda_follow_their_scores():
    base, name = bundle_of("llama", torch.float64), "blocks.0.down.weight"
    weight, norms = base.params[name], inputs_of(base, WINDOWS)[0]["blocks.0.down"].norm(dim=0)
    found = compressed(base, method="sparse_magnitude", pattern=0.5).masks[name]
    assert torch.equal(found, weight.abs() > weight.abs().median())
    scores = weight.abs() * norms
    found = compressed(base, method="wanda", pattern=0.5).masks[name]
    assert torch.equal(found, scores > scores.median(1, keepdim=True).values)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MIXTURES])
def test_refit_solves_its_least_squares_problem_and_beats_sparsegpt(family):
    base = bundle_of(family, torch.float64)
    # Narrow enough for 30 conjugate steps to converge.
    base = replace(base, params=ft.axes.take(base.axes, base.params, {"mlp.1": torch.arange(40)}))
    found = compressed(base)
    (dense_inputs, dense_end), (inputs, end) = inputs_of(base, WINDOWS), inputs_of(found, WINDOWS)
    for name in ("blocks.1.k", "blocks.1.up", "blocks.1.down"):
        x, old, new = inputs[name], base.params[f"{name}.weight"], found.params[f"{name}.weight"]
        missing = dense_inputs[name] @ old.T - x @ new.T
        if "down" in name and not base.model.config.post_norm:
            missing = (dense_end - end) / base.model.config.mlp_scale
        slope = missing.T @ x + 0.01 * x.square().sum(0).mean() * (old - new)
        assert slope[new != 0].norm() < 1e-3 * slope.norm()
    rival = inputs_of(compressed(base, method="sparsegpt"), WINDOWS)[1]
    assert (end - dense_end).norm() < (rival - dense_end).norm()


@pytest.mark.parametrize("family", ["connectome_gpt", "gpt_neox", "gpt2"])
def test_refit_aims_attention_at_the_dense_residual_stream(family):
    base = bundle_of(family, torch.float64)
    found, ids = compressed(base), torch.cat([b["inputs"] for b in WINDOWS])

    def after_attention(bundle):
        model, context = bundle.model, bundle.model.context(bundle.params, ids)
        x = model.block(bundle.params, 0, model.embed(bundle.params, ids, context), context)
        return (x + model.attention(bundle.params, 1, x, context)).flatten(0, 1) / model.config.attention_scale

    x, old, new = inputs_of(found, WINDOWS)[0]["blocks.1.o"], *(b.params["blocks.1.o.weight"] for b in (base, found))
    slope = (after_attention(base) - after_attention(found)).T @ x + 0.01 * x.square().sum(0).mean() * (old - new)
    assert slope[new != 0].norm() < 1e-3 * slope.norm()


@pytest.mark.parametrize("method", ["sparsegpt", "refit"])
def test_a_singular_hessian_gives_a_finite_result_and_an_infinite_input_names_the_layer(method):
    base = bundle_of(CONFIGS["llama"] | {"hidden_size": 64})
    base.params["blocks.0.attention_norm.weight"][:3] = torch.tensor([0.0, 1.0, 1.0])
    base.params["embed.weight"][:, 1] = base.params["embed.weight"][:, 2]
    base.params["blocks.1.mlp_norm.weight"].zero_()
    found = compressed(base, [batch(0, 1, 8)], method=method, format="W4A8_AWQ_BETA_CFG", rounding="gptq")
    assert all(leaf.isfinite().all() for leaf in found.params.values())
    assert found.model.apply(found.params, tokens()).isfinite().all()
    base.params["blocks.1.attention_norm.weight"][0] = torch.inf
    with pytest.raises(ft.InputError, match=r"inputs of blocks\.1\.[qkv] are not finite"):
        compressed(base, method=method)


def test_damping_rises_until_cholesky_succeeds():
    hessian = _solver.factored(torch.tensor([[1.0, 1.5], [1.5, 1.0]]))
    assert hessian.damping == pytest.approx(1.0)
    assert_close(hessian.factor.T @ hessian.factor, torch.linalg.inv(torch.tensor([[2.0, 1.5], [1.5, 2.0]])), 1e-5)


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_the_error_from_h_is_the_measured_one_under_awq(rounding):
    base = bundle_of("llama", torch.float64)
    base.params["blocks.0.attention_norm.weight"][5] *= 100
    found, errors = compressed_with_errors(base, method="sparsegpt", format="INT4_AWQ_CFG", rounding=rounding)
    x, scaled = (inputs_of(b, WINDOWS)[0]["blocks.0.q"] for b in (base, found))
    assert (x / scaled)[0].max() > 2 * (x / scaled)[0].min()
    expected = base.model.linear(base.params, "blocks.0.q", x)
    wrong = found.model.linear(found.params, "blocks.0.q", scaled) - expected
    assert errors["blocks.0.q"] == pytest.approx(float(wrong.square().sum() / expected.square().sum()))


def test_gptq_rounds_better_than_nearest():
    base = bundle_of("llama")
    errors = [
        compressed_with_errors(base, method="dense", format="INT4_AWQ_CFG", rounding=how)[1]
        for how in ("gptq", "nearest")
    ]
    assert sum(errors[0].values()) < 0.95 * sum(errors[1].values())


@pytest.mark.parametrize("format", ["INT8_SMOOTHQUANT_CFG", "INT4_AWQ_CFG"])
@pytest.mark.parametrize("family", FAMILIES)
def test_scales_fold_exactly(family, format):
    base = bundle_of(family, torch.float64)
    found = compressed(base, method="dense", format=format, smooth_alpha=0.5)
    assert not found.masks and not torch.equal(found.params["blocks.0.o.weight"], base.params["blocks.0.o.weight"])
    assert_close(base.model.apply(found.params, tokens()), base.model.apply(base.params, tokens()))


@pytest.mark.parametrize("method", ["dense", "sparse_magnitude", "wanda", "sparsegpt", "refit"])
def test_compressing_again_keeps_the_zeros(method):
    first = compressed(bundle_of("llama"), method="wanda", pattern=0.6, format="INT8_DEFAULT_CFG")
    zeros = {name: leaf == 0 for name, leaf in ft.quant.rounded(first.model, first.params).items()}
    for start in (first, replace(first, masks={})):
        again = compressed(start, method=method, pattern="3:4", rounding="gptq")
        assert again.model.linear == first.model.linear
        assert not any(again.params[name][zeros[name]].any() for name in leaves(first))


EXPORTS = [(family, "INT4_AWQ_CFG") for family in CONFIGS] + [
    (family, format) for family in ("qwen2", "gpt_neox", "opt") for format in PRESETS if "INT4" not in format
]


@pytest.mark.parametrize("family, format", EXPORTS)
def test_transformers_gives_an_export_our_logits(family, format, tmp_path):
    base = bundle_of(family)
    found, ids = compressed(base, method="wanda", format=ft.quant.Format(format, 16)), tokens(2, 9)
    ft.save(tmp_path / "dense", base)
    unpackable = "gpt2" in family or family == "granitemoe"
    if unpackable:
        with pytest.raises(ft.InputError, match="cannot be stored in its quantized format"):
            ft.save(tmp_path / "small", found)
    ft.save(tmp_path / "small", found, allow_dequantized=unpackable)
    dense, small = ((tmp_path / name / "model.safetensors").stat().st_size for name in ("dense", "small"))
    if unpackable:
        assert "quantization_config" not in read_json(tmp_path / "small/config.json")
    else:
        assert dense - small > 2 * sum(base.params[name].numel() for name in leaves(base))
    ours = found.model.apply(found.params, ids)
    assert (ours - base.model.apply(found.params, ids)).abs().max() > 1e-2
    # Where inputs are rounded, a last bit can flip a code and with it the logits of later tokens.
    close = (stock(tmp_path / "small")(ids).logits - ours).abs().amax(2) < 1e-4
    assert close.all() or (found.model.linear.inputs and close.float().mean() > 0.7)
    again = ft.load(tmp_path / "small")
    assert again.model.linear == found.model.linear and set(again.frozen) == set(found.frozen) != set()
    assert_same_bits(
        (again.masks, ft.quant.rounded(again.model, again.params)),
        (found.masks, ft.quant.rounded(found.model, found.params)),
    )


@pytest.mark.parametrize("format, group", [("INT4_AWQ_CFG", 16), ("INT4_AWQ_CFG", 20), ("INT8_DEFAULT_CFG", 16)])
def test_uneven_layers_export_in_bfloat16_and_come_back_on_the_grid(format, group, tmp_path):
    base = bundle_of("llama")
    narrow = replace(
        base, params=ft.axes.take(base.axes, base.params, {"mlp.0": torch.arange(21), "kv_heads.1": torch.tensor([1])})
    )
    found = compressed(narrow, format=ft.quant.Format(format, group))
    ft.save(tmp_path, found, dtype="bfloat16", allow_dequantized=group == 20)
    again = ft.load(tmp_path)
    assert ("quantization_config" in read_json(tmp_path / "config.json")) == (group != 20)
    assert again.stored_dtype == "bfloat16"
    for name in ("blocks.0.down", "blocks.0.up", "blocks.1.o"):
        assert torch.equal(again.model.linear.weight(again.params, name), found.model.linear.weight(found.params, name))
    theirs = stock(tmp_path, dtype=torch.float32)(tokens()).logits
    assert (theirs - again.model.apply(again.params, tokens())).abs().median() < (1e-2 if group == 20 else 1e-5)


def test_a_compressed_folder_without_our_side_file(tmp_path):
    for format in ("INT4_AWQ_CFG", "FP8_DEFAULT_CFG"):
        found = compressed(bundle_of("llama"), method="dense", format=ft.quant.Format(format, 16))
        ft.save(tmp_path / format, found)
        (tmp_path / format / "functrain.json").unlink()
    plain = ft.load(tmp_path / "INT4_AWQ_CFG")
    assert not plain.masks
    assert_close(plain.model.apply(plain.params, tokens()), stock(tmp_path / "INT4_AWQ_CFG")(tokens()).logits, 1e-4)
    expected = ft.quant.rounded(found.model, found.params)
    assert_close(ft.load(tmp_path / "FP8_DEFAULT_CFG").params, {name: expected[name] for name in plain.params}, 1e-6)


def test_weights_that_left_their_grid_are_noticed(tmp_path):
    ft.save(tmp_path, compressed(bundle_of("gpt2"), method="dense", format="INT4_AWQ_CFG"), allow_dequantized=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: x + 0.01 for name, x in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ft.InputError, match="no longer describes"):
        ft.load(tmp_path)


@pytest.mark.parametrize("format", PRESETS)
def test_the_gradient_is_straight_through_and_the_laws_hold(format):
    base = compressed(bundle_of("qwen2", torch.float64), method="wanda", format=format)
    x, slope = torch.randn(5, 32, dtype=torch.float64), torch.randn(5, 48, dtype=torch.float64)
    linear = base.model.linear
    to_params, to_x = torch.func.grad(lambda p, x: (linear(p, "blocks.0.up", x) * slope).sum(), (0, 1))(base.params, x)
    rounded_x = linear({"a.weight": torch.eye(32), "a.input_step": base.params.get("blocks.0.up.input_step")}, "a", x)
    assert_close(
        (to_params["blocks.0.up.weight"], to_x),
        (slope.T @ rounded_x, slope @ linear.weight(base.params, "blocks.0.up")),
    )

    def step_at(lr, **settings):
        objective = ft.losses.next_token(replace(base.model, remat=bool(settings)))
        return ft.make_step(objective, ft.optim.adamw(lr, eps=1e-4), frozen=base.frozen, **settings)

    start, data = step_at(0.01).init(base.params, masks=base.masks), batch()
    expected = step_at(0.01)(start, batch())[0]
    assert_close(step_at(0.01, micro_batch_size=3)(copy(start), batch(), donate=True)[0], expected, 1e-8)
    swept = torch.func.vmap(lambda lr: step_at(lr)(start, data)[0].params)(torch.tensor([0.1, 0.01]).double())
    assert_close({name: leaf[1] for name, leaf in swept.items()}, expected.params, 1e-8)
    assert all(torch.equal(expected.params[name], base.params[name]) for name in ft.quant.step_names(base.params))


@pytest.mark.parametrize("format", PRESETS)
def test_dithering_keeps_the_function_and_lets_small_updates_through(format):
    base = compressed(bundle_of("llama"), method="dense", format=ft.quant.Format(format, 128))
    on_grid = base.params | ft.quant.rounded(base.model, base.params)
    assert_same_bits(ft.quant.dithered(base.model, base.params, ft.random.key(0)), base.params)
    moved = ft.quant.dithered(base.model, on_grid, ft.random.key(0))
    before = ft.quant.rounded(base.model, on_grid)
    assert_same_bits(ft.quant.rounded(base.model, moved), before)

    def share_changed(params, name="blocks.0.up.weight"):
        nudged = params | {name: params[name] * (1.001 if "INT8" in format else 1.02)}
        return (ft.quant.rounded(base.model, nudged)[name] != before[name]).float().mean()

    assert share_changed(on_grid) == 0 and share_changed(moved) > 0.01


def test_only_meant_zeros_are_taken_for_a_pattern():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    int4 = ft.quant.Format("INT4_AWQ_CFG").weights[0]
    sparse = weight * TWO_OF_FOUR.choose(weight.abs())
    assert ft.sparse.find_pattern(int4.round(sparse, int4.fit(sparse))) == TWO_OF_FOUR
    assert ft.sparse.find_pattern(weight * (weight > 0)).remove == pytest.approx(0.5, abs=0.02)
    for dense in (int4.round(weight, int4.fit(weight)), torch.nn.functional.pad(weight, (0, 200, 0, 64)), 0 * weight):
        assert ft.sparse.find_pattern(dense) is None


def test_a_glob_that_matches_no_matrix_is_refused():
    with pytest.raises(ft.InputError, match=r"No matrix matches '\*.dwon'"):
        ft.passes.run(bundle_of("llama"), WINDOWS, [ft.passes.quantize({"*.dwon": "w8a16", "*": "w4a16"})])
