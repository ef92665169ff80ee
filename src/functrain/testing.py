"""Checks of your own transform, probe or pass against the library's laws, for your tests.

Each raises an `AssertionError` that names the law which is broken.

>>> check_transform(ft.optim.lion(0.01))
>>> check_probe(ft.probes.grad_ema())
>>> check_pass(ft.passes.sparsify("2:4", "wanda"))
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from functrain import autodiff, io, losses, optim, passes, prune, random, sparse, tree
from functrain.errors import InputError
from functrain.io import Bundle
from functrain.optim import Transform
from functrain.passes import Pass, Site
from functrain.train import Probe, Step, TrainState, make_step
from functrain.tree import Tree

__all__ = ["check_pass", "check_probe", "check_transform"]

_STEPS = 4


def check_transform(transform: Transform, *, tolerance: float = 1e-5) -> None:
    """On a small decoder in fp64, with dense weights, masked ones and cut units. `tolerance` is for rounding.

    It raises at the first law that `transform` breaks.
    """
    base = _small()
    with _law("A transform is a pure function that keeps its trees' structure"):
        optim.require_pure(transform, base.params)
    step = make_step(losses.next_token(base.model), transform, axes=base.axes)
    _check_step(step, base, tolerance)
    with _law("A pruned weight is exactly zero after every step"):
        masks = sparse.random_masks(base.params, 0.5)
        for donate in (False, True):
            state = _trained(step, step.init(_copy(base.params), masks=masks), donate=donate)[0].averaged()
            assert not any(state.params[name][~live].any() for name, live in masks.items()), "a masked weight moved"
    with _law("The step composes with grad"):
        state = step.init(base.params)
        slope = torch.func.grad(lambda x: tree.norm(_trained(step, state._replace(params=x), 2)[0].params))(base.params)
        assert tree.norm(slope).isfinite(), "the derivative through two steps is not finite"


def check_probe(probe: Probe, *, tolerance: float = 1e-5) -> None:
    """Beside AdamW with its update recorded.

    It raises at the first law that `probe` breaks. `tolerance` is for rounding.
    """
    base, optimizer = _small(), optim.record_update(optim.adamw(0.01, eps=1e-4))
    plain = make_step(losses.next_token(base.model), optimizer, axes=base.axes)
    step = replace(plain, probes={"probe": probe})
    for donate in (False, True):
        with _law("A probe does not change the trajectory"):
            probed, alone = (_trained(own, own.init(_copy(base.params)), donate=donate)[0] for own in (step, plain))
            _assert_close((probed.params, probed.opt), (alone.params, alone.opt), 0)
    _check_step(step, base, tolerance)


def check_pass(method: Pass | Callable[[Site], Site] | Sequence[Pass], *, model: str | Bundle = "tiny-llama") -> None:
    """One pass or a list, on a built-in size or a bundle. `method` is what `passes.run` takes."""
    base, steps = (
        io.load(model) if isinstance(model, str) else model,
        [method] if isinstance(method, Pass) or callable(method) else method,
    )
    windows, before = [_batch(seed) for seed in range(_STEPS)], _copy(base.params)

    def run(bundle: Bundle, folder: Path | None = None) -> Bundle:
        return passes.run(bundle, windows, steps, folder=folder, progress=False)

    def logits(bundle: Bundle) -> Tensor:
        return bundle.model.apply(bundle.params, windows[0]["inputs"])

    with _law("A pass changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
        whole = run(base)
        _assert_close(base.params, before, 0)
        _assert_close(run(base).params, whole.params, 0)
    with tempfile.TemporaryDirectory() as scratch:
        with _law("Passes that are stopped after a block, and resumed, give the same bits"):
            list(islice(passes.by_block(base, windows, steps, folder=Path(scratch, "blocks"), progress=False), 1))
            _assert_close(run(base, Path(scratch, "blocks")).params, whole.params, 0)
        with _law("What is saved computes what was in memory"):
            io.save(Path(scratch, "model"), whole, dtype="float32")
            _assert_close(logits(io.load(Path(scratch, "model"))), logits(whole), 1e-4)


def _check_step(step: Step, base: Bundle, tolerance: float) -> None:
    start = step.init(base.params)
    with _law("A pure step changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
        before, expected = _copy(start), _trained(step, start)
        _assert_close(start, before, 0)
        _assert_close(_trained(step, start), expected, 0)
    with _law("The donated step agrees with the pure one. Is `leafwise` true of it?"):
        _assert_close(_trained(step, _copy(start), donate=True), expected, tolerance)
    with _law("Micro-batches change only rounding"):
        _assert_close(_trained(replace(step, micro_batch_size=2), start)[0].params, expected[0].params, tolerance)
    with _law("Stopping and resuming gives the same bits"), tempfile.TemporaryDirectory() as scratch:
        io.save_checkpoint(Path(scratch, "saved"), _trained(step, start, 2)[0])
        saved = tree.named(io.load_checkpoint(Path(scratch, "saved")).state)
        _assert_close(_trained(step, tree.map_named(lambda name, _: saved[name], start))[0], expected[0], 0)
    with _law("The step composes with vmap. Does it branch on a tensor's value?"):
        names = list(tree.named(start))

        def params_after(*leaves: Tensor) -> Tree:
            own = dict(zip(names, leaves, strict=True))
            return _trained(step, tree.map_named(lambda name, _: own[name], start))[0].params

        both = torch.vmap(params_after)(*tree.named(tree.stack([start, start])).values())
        _assert_close(tree.map(lambda leaf: leaf[1], both), expected[0].params, tolerance)
    with _law("A cut carries the state. Does state of another shape declare its `axes`?"):
        assert base.axes
        cut = prune.cut(base.axes, _trained(step, start, 2)[0], [("mlp.0", 3), ("residual", 5)])
        narrow = _trained(step, prune.slice_dead(base.axes, cut))[0]
        assert not narrow.skipped and tree.norm(narrow.params).isfinite(), "training after a cut is not finite"


def _small() -> Bundle:
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    base = io.load({"model_type": "llama", "vocab_size": 16, "max_position_embeddings": 16, **sizes})
    params = tree.map(Tensor.double, base.params)
    return replace(base, params=tree.axpy(0.2, tree.normal_like(random.key(0), params), params))


def _batch(seed: int) -> losses.Batch:
    return losses.token_batch(random.uniform(random.key(seed), (4, 9)) * 16)


def _trained(step: Step, state: TrainState, steps: int = _STEPS, donate: bool = False) -> tuple[TrainState, Tree]:
    """Up to step `steps`, with the last metrics."""
    metrics: Tree = {}
    for number in range(0 if autodiff.transforms_active() else int(state.step), steps):
        state, metrics = step(state, _batch(number), donate=donate)
    return state, metrics


def _copy(any_tree: Tree) -> Tree:
    return tree.map(torch.clone, any_tree)


def _assert_close(found: Tree, expected: Tree, tolerance: float) -> None:
    torch.testing.assert_close(tree.named(found), tree.named(expected), rtol=tolerance, atol=tolerance, equal_nan=True)


@contextmanager
def _same_rng() -> Iterator[None]:
    before = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), before), "it drew from the global RNG. Draw from a key"


@contextmanager
def _law(law: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, InputError, RuntimeError, ValueError) as error:
        raise AssertionError(f"A law is broken: {law}\n{error}") from error
