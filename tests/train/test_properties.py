"""Laws that hold for any shapes, cuts, splits and stops."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import functrain as ft
from functrain import tree
from functrain.quant._quantizer import codes
from helpers import FAMILIES, assert_close, assert_same_bits, batch, bundle_of, copy, rows_of, tokens, untimed
from strategies import SEEDS, configs, examples

SCALARS = st.floats(-4, 4)
SHAPES = st.recursive(
    st.lists(st.integers(0, 3), max_size=3).map(lambda sizes: torch.empty(sizes)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, st.none())
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)
    ),
    max_leaves=6,
)


def normal(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def reordered(node):
    """The same tree, with its dicts filled in the opposite order."""
    if isinstance(node, dict):
        return {key: reordered(node[key]) for key in reversed(node)}
    return type(node)(map(reordered, node)) if isinstance(node, list | tuple) else node


@examples(60)
@given(SHAPES, SEEDS, SCALARS)
def test_tree_algebra_is_that_of_one_flat_vector(shapes, seed, a):
    def flat(x):
        return torch.cat([leaf.flatten() for _, leaf in sorted(tree.named(x).items())])

    draw = normal(seed)
    x, y = (tree.map(lambda leaf: draw(*leaf.shape), shapes) for _ in range(2))
    u, v, y = flat(x), flat(y), reordered(y)
    before = copy((x, y))
    found = [tree.add(x, y), tree.sub(x, y), tree.mul(x, y), tree.scale(a, x), tree.axpy(a, x, y), tree.lerp(x, y, a)]
    assert_close([flat(z) for z in found], [u + v, u - v, u * v, a * u, a * u + v, u + a * (v - u)])
    assert_close([tree.inner(x, y), tree.inner(y, x), tree.norm(x)], [u @ v, u @ v, u.norm()])
    assert_close(tree.cosine(x, y), torch.nn.functional.cosine_similarity(u, v, dim=0))
    assert tree.size(x) == len(u) and tree.cosine(x, tree.zeros_like(x)) == 0
    assert_same_bits((x, y), before)


def step_for(base, **how):
    # With the usual eps, Adam would blow the rounding in a gradient of zero up to whole steps.
    optimizer = ft.optim.random_scale(ft.optim.adamw(1e-2, eps=1e-4, weight_decay=0.1))
    probes = {"ema": ft.probes.grad_ema(0.9)}
    return ft.make_step(ft.losses.next_token(base.model), optimizer, clip=1.0, axes=base.axes, probes=probes, **how)


@examples(40)
@given(configs(), st.data())
def test_masked_equals_sliced(config, data):
    base = bundle_of(config, torch.float64)
    step, units = step_for(base), []
    kinds = {"mlp", "kv_heads", "group", "residual"} - set(base.axes.uncuttable)
    for axis, size in sorted(ft.axes.sizes(base.axes, base.params).items()):
        if axis.partition(".")[0] in kinds:
            places = data.draw(st.sets(st.integers(0, size - 1), max_size=size - 1), label=axis)
            units += [(axis, place) for place in sorted(places)]
    masked = ft.prune.cut(base.axes, step(step.init(base.params), batch(0, 2, 5))[0], units)
    sliced = ft.prune.slice_dead(base.axes, masked)
    assert (tree.size(sliced.params) < tree.size(base.params)) == bool(units)
    assert_close(*(base.model.apply(state.params, tokens(2, 6)) for state in (masked, sliced)))
    masked, sliced = (step(state, batch(1, 2, 5))[0] for state in (masked, sliced))
    assert_close(ft.prune.slice_dead(base.axes, masked), sliced, 1e-8)


@examples(100)
@given(st.integers(2, 8), st.integers(1, 3), st.integers(1, 20), st.integers(1, 4), SEEDS, st.data())
def test_n_of_m_keeps_exactly_the_best_n_and_of_ties_the_later(m, rows, columns, levels, seed, data):
    n, scores = data.draw(st.integers(1, m - 1)), tokens(rows, columns, seed, levels).float()
    stays = ft.sparse.Pattern.parse(f"{n}:{m}").choose(scores)
    for group_scores, group_stays in zip(scores.split(m, 1), stays.split(m, 1), strict=True):
        for values, flags in zip(group_scores.tolist(), group_stays.tolist(), strict=True):
            best = sorted(range(len(values)), key=lambda place: (values[place], place))[-n:]
            assert flags == [place in best for place in range(len(values))]


@examples(60)
@given(st.integers(1, 99), st.integers(1, 10), st.integers(1, 20), st.integers(1, 4), SEEDS)
def test_a_share_removes_an_exact_count_with_ties(percent, rows, columns, levels, seed):
    scores, pattern = tokens(rows, columns, seed, levels).float(), ft.sparse.Pattern.parse(percent / 100)
    going = sorted(range(scores.numel()), key=lambda place: scores.flatten()[place])[: percent * scores.numel() // 100]
    assert (~pattern.choose(scores)).flatten().nonzero().flatten().tolist() == sorted(going)
    assert (~pattern.choose(scores, by_row=True)).sum(1).tolist() == [percent * columns // 100] * rows


@pytest.mark.parametrize("name", ["INT8_DEFAULT_CFG", "FP8_DEFAULT_CFG", "INT4_AWQ_CFG"])
@examples(40)
@given(st.integers(1, 4), st.integers(1, 20), st.integers(1, 9), st.integers(-20, 20), st.floats(0, 1), SEEDS)
def test_a_quantizer_round_trips(name, rows, columns, group, exponent, zeros, seed):
    (quantizer,), draw = ft.quant.Format(name, group).weights, normal(seed)
    weight = (draw(rows, columns) * 10.0**exponent * (draw(rows, columns).sigmoid() > zeros)).float()
    step = quantizer.fit(weight)
    rounded, spread = quantizer.round(weight, step), quantizer.spread(step, columns)
    # FP8 has 3 bits after the point, and its smallest code is 2^-9.
    bound = torch.maximum(weight.abs() / 16, spread / 2**10) if quantizer.number == "fp8" else spread / 2
    assert ((rounded - weight).abs() <= 1.0001 * bound).all() and not rounded[weight == 0].any()
    assert torch.equal(quantizer.round(rounded, step), rounded)
    torch.testing.assert_close(quantizer.fit(rounded), step, rtol=1e-6, atol=0)
    stored = codes(quantizer.number, weight, spread).to(torch.float8_e4m3fn if "FP8" in name else torch.int8)
    assert torch.equal(stored.float() * spread, rounded)
    assert quantizer.number != "int4" or stored.abs().max() <= 7


@examples(25)
@given(st.sampled_from(FAMILIES), st.lists(st.integers(0, 6), min_size=1, max_size=7), st.booleans(), st.data())
def test_any_split_into_micro_batches_gives_the_whole_batchs_step(family, targets, donate, data):
    base, rows = bundle_of(family, torch.float64, dropout=0.2), batch(0, len(targets), 6)
    rows["weights"] *= torch.arange(6) < torch.tensor(targets)[:, None]
    whole, split = step_for(base), step_for(base, micro_batch_size=data.draw(st.integers(1, len(targets) + 1)))
    assert_close(split(split.init(copy(base.params)), rows, donate=donate), whole(whole.init(base.params), rows), 1e-8)


@pytest.mark.parametrize("streaming", [False, True])
def test_any_stops_and_resumes_give_the_bits_of_an_unbroken_run(streaming, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{math.factorial(n)} " for n in range(19)))
    base, steps = bundle_of("llama", dropout=0.1), 9

    def run(out, **how):
        text, step = ft.data.Text(tmp_path / "a.txt", streaming=streaming), step_for(base)
        data = ft.data.prepare(text, base.tokenizer, length=8, batch_size=3, eval_windows=1, shuffle_buffer=4)
        plans = [ft.prune.plan(base.axes, base.params, kind, 0.4, steps=steps) for kind in ("mlp", "residual")]
        how |= {"edit": ft.prune.gradual(base.axes, plans), "report": False, "progress": False}
        return ft.fit(step, step.init(base.params), data.source, steps=steps, out=out, **how)

    unbroken = run(tmp_path / "unbroken")

    @examples(8)
    @given(st.sets(st.integers(1, steps - 1), min_size=1, max_size=4), st.none() | st.integers(1, steps))
    def check(stops, save_every):
        with tempfile.TemporaryDirectory() as folder:
            for stop in sorted(stops):
                assert not run(Path(folder), stop_at=stop, save_every=save_every).finished
            resumed = run(Path(folder), save_every=save_every)
            assert_same_bits(resumed.state, unbroken.state)
            assert resumed.cursor == unbroken.cursor
            assert untimed(rows_of(folder)) == untimed(rows_of(tmp_path / "unbroken"))

    check()
