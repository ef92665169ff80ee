"""A user's own grid gets the refit, the rounding, the knapsack, training and a folder, with no code of its own."""

from dataclasses import dataclass

import pytest
import torch

import functrain as ft
import wrapped_families
from functrain.quant import Grid
from helpers import CONFIGS, batch, bundle_of, stock, tokens

WINDOWS = [batch(seed, length=32) for seed in range(4)]
LLAMA = CONFIGS["llama"] | {"num_hidden_layers": 1}


def normal_quantiles(bits):
    quantiles = torch.special.ndtri(torch.linspace(0.04, 0.97, 2**bits))
    return Grid(f"normal-{bits}", quantiles / quantiles.max(), group=16)


GRIDS = [
    normal_quantiles(3),
    Grid("ternary", (-1, 0, 1), group=8, scales="power-of-two"),
    Grid("uneven", (0, 1, 3, 4, 9), group=4, scales="float16", offsets=True),
    Grid("int6", range(-32, 32), scales="float32"),
    Grid("tiny-floats", (-4, -2, -1, 0, 1, 2, 4), group=16, scales="fp8"),
]


def logits(bundle):
    return bundle.model.apply(bundle.params, tokens(rows=16, length=32, seed=9))


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.number)
def test_each_weight_gets_the_nearest_value_of_its_group(grid):
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    leaf = grid.fit(weight)
    scale, offset = (part.repeat_interleave(grid.group, 1)[..., None] for part in grid.parts(leaf))
    choices = torch.tensor(grid.values) * scale + offset
    rounded = grid.round(weight, leaf)
    torch.testing.assert_close((rounded - weight).abs(), (choices - weight[..., None]).abs().amin(2))
    assert not rounded[0].any() and torch.equal(grid.round(rounded, leaf), rounded)


@pytest.mark.parametrize(("values", "least_error"), [((-1, 1), 0.3634), ((-1, 0, 1), 0.1902), ((-3, -1, 1, 3), 0.1188)])
def test_the_scales_reach_the_least_error_of_a_uniform_grid_on_a_gaussian(values, least_error):
    """The errors are those of Max's table of 1960."""
    weight = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    grid = Grid("coarse", values, group=128)
    assert float((grid.round(weight, grid.fit(weight)) - weight).square().mean()) == pytest.approx(
        least_error, rel=0.04
    )


@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.number)
def test_a_grid_is_rounded_better_than_to_the_nearest_and_is_stored_packed(grid, tmp_path):
    base = bundle_of(LLAMA | {"intermediate_size": 64})
    small = ft.quantize(base, WINDOWS, grid)
    nearest = ft.overlays.add(base, grid, base.model.in_blocks)
    errors = [
        sum(
            (model.model.apply(model.params, b["inputs"]) - base.model.apply(base.params, b["inputs"])).norm()
            for b in WINDOWS
        )
        for model in (small, nearest)
    ]
    assert errors[0] < 0.95 * errors[1]

    ft.save(tmp_path / "small", small)
    again = ft.load(tmp_path / "small")
    assert again.model.overlays.of("blocks.0.q") == (grid,) and torch.equal(logits(again), logits(small))
    size = ft.methods.choose_types(base, grid).bytes
    assert size < (tmp_path / "small/model.safetensors").stat().st_size < size + 1500

    ft.save(tmp_path / "plain", small, allow_dequantized=True)
    torch.testing.assert_close(stock(tmp_path / "plain")(tokens()).logits, small.model.apply(small.params, tokens()))
    assert torch.equal(logits(ft.load(tmp_path / "plain")), logits(small))


def test_the_knapsack_gives_finer_grids_to_the_matrices_that_matter(tmp_path):
    base = bundle_of(LLAMA)
    base.params["blocks.0.o.weight"] *= 1e-3  # Attention then hardly matters.
    grids = [normal_quantiles(bits) for bits in (2, 4, 6)]
    least, most = (ft.methods.choose_types(base, grid).bytes for grid in grids[::2])
    max_size = (least + most) // 2 + 2000
    small = ft.quantize(base, WINDOWS, grids, max_size=max_size)
    bits = {name: stack[0].bits for name, stack in small.model.overlaid(small.params).items()}
    assert [bits[f"blocks.0.{name}"] for name in "qo"] == [2, 2]
    assert min(bits[f"blocks.0.{name}"] for name in ("gate", "up", "down")) >= 4
    ft.save(tmp_path / "small", small)
    assert max_size - 2000 < (tmp_path / "small/model.safetensors").stat().st_size <= max_size
    with pytest.raises(ft.InputError, match="above `max_size`"):
        ft.methods.choose_types(base, grids, max_size=least - 1)


def test_training_stays_on_the_grid_and_is_exported(tmp_path):
    grid = normal_quantiles(4)
    small = ft.quantize(bundle_of(LLAMA), WINDOWS, grid, keep_precision={"embed": grid.number})
    step = ft.make_step(ft.losses.next_token(small.model), ft.optim.adamw(1e-2), frozen=small.frozen)
    state = step.init(ft.quant.dithered(small.model, small.params, ft.random.key(0)))
    assert torch.equal(logits(small.at(state)), logits(small))
    result = ft.fit(step, state, ft.data.from_batches(WINDOWS[:1] * 10), steps=10, out=tmp_path / "run", bundle=small)
    losses = ft.load_metrics(tmp_path / "run")["loss"]
    tuned = ft.load(tmp_path / "run")
    assert losses[-1] < losses[0] - 0.5 and torch.equal(logits(tuned), logits(small.at(result.state)))
    for name in ("embed", "blocks.0.up"):
        weight, scales = tuned.params[f"{name}.weight"], small.params[f"{name}.grid_step"]
        assert torch.equal(grid.round(weight, scales), weight) and not torch.equal(
            weight, small.params[f"{name}.weight"]
        )


@pytest.mark.slow
def test_a_wrapped_model_with_experts_takes_a_grid(tmp_path):
    base = ft.load(wrapped_families.published("gpt_oss", tmp_path / "base", num_hidden_layers=2))
    small = ft.quantize(base, WINDOWS, GRIDS[-1])
    assert small.model.overlaid(small.params).keys() == set(base.model.in_blocks)
    ft.save(tmp_path / "small", small)
    assert torch.equal(logits(ft.load(tmp_path / "small")), logits(small))


def test_a_subclass_gives_its_own_rule_for_scales():
    @dataclass(frozen=True)
    class Sixteenths(Grid):
        def storable(self, numbers):
            return (16 * numbers).round() / 16

    small = ft.quantize(bundle_of(LLAMA), WINDOWS, Sixteenths("sixteenths", range(-4, 4), group=16))
    scales = 16 * small.params["blocks.0.q.grid_step"]
    assert scales.any() and torch.equal(scales, scales.round())


def test_zeros_stay_on_a_grid_that_has_one_and_any_other_is_refused():
    sparse = ft.passes.run(bundle_of(LLAMA), [], [ft.passes.sparsify("2:4", "sparse_magnitude")])
    small = ft.quantize(sparse, WINDOWS, GRIDS[-1])
    weights = ft.quant.rounded(small.model, small.params)
    assert len(small.masks) == 7 and not any(weights[name][~live].any() for name, live in small.masks.items())
    with pytest.raises(ft.InputError, match="is sparse, and normal-3 has no exact zero"):
        ft.methods.choose_types(sparse, GRIDS[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid("one", (1,)), "2 to 256 different finite numbers"),
        (lambda: Grid("nan", (-1, float("nan"))), "2 to 256 different finite numbers"),
        (lambda: Grid("positive", (0, 1)), "both signs, or else `offsets`"),
        (lambda: Grid("g", (-1, 1), group=0), "`group` of 1 or more"),
        (lambda: Grid("g", (-1, 1), scales="int8"), "int8"),
        (lambda: Grid("g", (0, 1), scales="fp8", offsets=True), "cannot be of the type fp8"),
        (lambda: Grid("g", (-1, 1), group=64), "has rows of 32, and g needs a multiple of 64"),
        (lambda: Grid("q4_0", (-1, 1)), "a name that no other grid or format has"),
        (lambda: GRIDS[:2], "needs a `max_size`"),
        (lambda: ft.quant.Quantizer("int8", "row"), "a list of grids"),
        (lambda: ["q4_0", "q8_0"], "a list of grids"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(make, message):
    with pytest.raises(ft.InputError, match=message):
        ft.methods.choose_types(ft.load(LLAMA, weights="shapes"), make())
