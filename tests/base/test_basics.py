"""Tree maths, keys, schedules and axes."""

import math
import subprocess
import sys

import pytest
import torch

import functrain as ft
from helpers import assert_same_bits, bundle_of


def test_tree_maths_match_flat_vectors():
    a, b = torch.randn(2, 11, dtype=torch.float64)
    x, y = ({"z": v[:4].view(2, 2), "a": [v[4:10], (v[10], None)]} for v in (a, b))
    y = dict(reversed(y.items()))
    assert ft.tree.inner(x, y).item() == pytest.approx(a @ b)
    assert ft.tree.norm(ft.tree.axpy(3.0, x, y)).item() == pytest.approx((3 * a + b).norm())
    assert ft.tree.cosine(x, y).item() == pytest.approx(torch.cosine_similarity(a, b, 0))
    assert ft.tree.cosine_by_leaf(x, y)["z"].item() == pytest.approx(torch.cosine_similarity(a[:4], b[:4], 0))
    assert ft.tree.norm_by_leaf(x)["a"][0].item() == pytest.approx(a[4:10].norm())
    assert ft.tree.cosine(x, ft.tree.zeros_like(x)) == 0
    assert list(ft.tree.named(x)) == ["a/0", "a/1/0", "z"]


def test_the_norm_of_a_large_leaf_keeps_its_digits():
    x = torch.randn(20_000_000)
    assert ft.tree.norm(x).item() == pytest.approx(x.double().norm().item(), rel=1e-5)


def test_the_norm_has_a_finite_gradient_at_zero():
    assert torch.func.grad(ft.tree.norm)(torch.zeros(3)).tolist() == [0, 0, 0]


def test_find_names_a_missing_field():
    with pytest.raises(KeyError, match="delta"):
        ft.tree.find(ft.optim.adamw(0.1).init(torch.zeros(2)), "delta")


def test_the_hash_is_splitmix64():
    # The generator's published first output for the seed 1234567.
    assert ft.random.fold_in(ft.random.key(1234567), 0)[0] == 6457827717110365317


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (ft.random.uniform, lambda x: x),
        (ft.random.normal, torch.special.ndtr),
        (ft.random.exponential, lambda x: 1 - torch.exp(-x)),
    ],
)
def test_draws_have_their_distribution(draw, cdf):
    within = draw(ft.random.key(3), (100, 200)).flatten()
    across = torch.vmap(lambda step: draw(ft.random.fold_in(ft.random.key(3), step)))(torch.arange(20_000))
    for sample in (within, across):
        distance = (cdf(sample.sort().values) - torch.linspace(0, 1, len(sample))).abs().max()
        assert distance < 1.95 / math.sqrt(len(sample))  # Kolmogorov-Smirnov at the 0.1% level
        assert torch.corrcoef(torch.stack([sample[1:], sample[:-1]]))[0, 1].abs() < 0.03


def test_all_64_bits_of_a_seed_count():
    assert len({ft.random.uniform(ft.random.key(seed)).item() for seed in (0, 1, 2**32, 2**63, -1)}) == 5


@pytest.mark.parametrize("shape", [(1000,), (37, 11), (3, 20, 9)])
def test_a_large_draw_in_pieces_is_the_draw_at_once(shape, monkeypatch):
    keys = ft.random.split(ft.random.skip_rows(ft.random.key(0), 5), 2)
    expected = torch.stack([ft.random.normal(key, shape) for key in keys])
    monkeypatch.setattr(ft.random, "_AT_ONCE", 64)
    assert torch.equal(torch.vmap(lambda key: ft.random.normal(key, shape))(keys), expected)


def test_a_key_that_skips_rows_continues_the_draw():
    key = ft.random.key(0)
    later = ft.random.fold_in(ft.random.skip_rows(key, 3), "x")
    assert torch.equal(ft.random.uniform(later, (2, 5)), ft.random.uniform(ft.random.fold_in(key, "x"), (5, 5))[3:])


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_decays_match_transformers(name):
    from transformers import get_scheduler

    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], lr=1.0), 5, 20).lr_lambdas[0]
    ours = getattr(ft.schedules, name)(1.0, 20, warmup=5)
    assert [ours(t).item() for t in range(6, 21)] == pytest.approx([theirs(t - 1) for t in range(6, 21)])
    assert [ours(t).item() for t in range(1, 6)] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1.0])


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (1, 1), (5, 0), (5, 5), (3, 9)])
def test_no_schedule_divides_by_zero_or_stands_still(steps, warmup):
    for make in (ft.schedules.linear, ft.schedules.cosine):
        assert all(0 < make(1.0, steps, warmup=warmup)(t) <= 1 for t in range(1, steps + 1))


def test_reduce_expand_and_take_agree_on_a_compound_axis():
    base = bundle_of("llama")
    p, axes = base.params, base.axes
    second = p["blocks.1.q.weight"][16:].sum() + p["blocks.1.o.weight"][:, 16:].sum()
    second += p["blocks.1.k.weight"][8:].sum() + p["blocks.1.v.weight"][8:].sum()
    assert ft.axes.reduce(axes, p, "kv_heads")["kv_heads.1"][1].item() == pytest.approx(second.item(), abs=1e-4)
    flags = ft.axes.expand(axes, {"group.0": torch.tensor([False, True])}, p)
    assert flags["blocks.0.q.weight"].flatten().tolist() == ([False] * 8 + [True] * 8) * 2
    taken = ft.axes.take(axes, p, {"group.0": torch.tensor([1]), "kv_heads.0": torch.tensor([1])})
    assert_same_bits(taken["blocks.0.q.weight"], p["blocks.0.q.weight"][24:])
    with pytest.raises(ft.InputError, match="There are: group, head_dim"):
        ft.axes.reduce(axes, p, "neurons")


def test_importing_loads_no_heavy_library():
    script = """
import sys, functrain as ft
from functrain_recipes import demo, diagnose, eval, export, generate, prune_train, report
assert "torch" not in sys.modules
del sys.modules["tyro"]
for name in ft.__all__:
    getattr(ft, name)
assert not {"datasets", "transformers", "tyro", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
