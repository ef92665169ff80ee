"""Checks of your own transform, probe or pass against the library's laws, for your tests.

Each raises an `AssertionError` that names the law which is broken.

>>> check_transform(ft.optim.lion(0.01))
>>> check_probe(ft.probes.grad_ema())
>>> check_pass(ft.passes.sparsify("2:4", "wanda"))
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import torch
from torch import Tensor

from functrain import autodiff, io, losses, optim, passes, prune, random, sparse, tree
from functrain.errors import InputError
from functrain.masks import weights as weight_masks
from functrain.models import Bundle
from functrain.optim import Transform
from functrain.optim._transform import updated
from functrain.passes import Pass, Site
from functrain.train import Probe, Step, TrainState, make_step
from functrain.tree import Tree

__all__ = ["check_pass", "check_probe", "check_transform"]

_STEPS = 4
_DIFFERENCES = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3)


def check_transform(transform: Transform, *, tolerance: float = 1e-5, steps: int = 110) -> None:
    """Checks a transform on a small decoder in fp64, with dense weights, masked ones and cut units.

    It raises at the first law that `transform` breaks. `tolerance` is for rounding. Purity and `leafwise` are checked
    at each of `steps` steps, so give more if the transform does something at a longer interval. A transform that
    refuses the decoder's parameters, as `optim.muon` does outside a `partition`, raises its own `InputError`.
    """
    base = _small()
    step = make_step(losses.next_token(base.model), transform, axes=base.axes)
    # Outside any law, so that a mistake which the transform or the step can name keeps its own message.
    grads, params = _copy(base.params), _copy(base.params)
    updated(transform, grads, step.init(params).opt, params, torch.tensor(1), random.key(0))
    with _law("A transform is a pure function that keeps its trees' structure"):
        optim.require_pure(transform, base.params)
    _check_step(step, base, tolerance, steps)
    with _law("A pruned weight is exactly zero after every step"):
        masks = sparse.random_masks(base.params, 0.5)
        for donate in (False, True):
            state = _trained(step, step.init(_copy(base.params), masks=masks), donate=donate)[0].averaged()
            assert not any(state.params[name][~live].any() for name, live in masks.items()), "a masked weight moved"
    with _law("A derivative through the step is exact, or is refused. Is something detached?"):
        _check_derivative(step, base, tolerance)


def check_probe(probe: Probe, *, tolerance: float = 1e-5, steps: int = 12) -> None:
    """Checks a probe beside AdamW with its update recorded.

    It raises at the first law that `probe` breaks. `tolerance` and `steps` are as in `check_transform`.
    """
    base, optimizer = _small(), optim.record_update(optim.adamw(0.01, eps=1e-4))
    plain = make_step(losses.next_token(base.model), optimizer, axes=base.axes)
    step = make_step(plain.objective, optimizer, axes=base.axes, probes={"probe": probe})
    step(step.init(_copy(base.params)), _batch(0))  # a mistake that the step names is no broken law
    with _law("A probe does not change the trajectory"):
        for donate in (False, True):
            probed = _trained(step, step.init(_copy(base.params)), steps, donate)[0]
            alone = _trained(plain, plain.init(_copy(base.params)), steps, donate)[0]
            _assert_close((probed.params, probed.opt), (alone.params, alone.opt), 0)
    with _law("A probe that is not due keeps the form of its state"):
        step(step.init(_copy(base.params)), _batch(0), due=())
    _check_step(step, base, tolerance, steps)


def check_pass(method: Pass | Callable[[Site], Site] | Sequence[Pass], *, model: str | Bundle = "tiny-llama") -> None:
    """Checks one pass or a list, on a built-in size or a bundle. `method` is what `passes.run` takes."""
    base = io.load(model) if isinstance(model, str) else model
    steps = [method] if isinstance(method, Pass) or callable(method) else method
    windows = [_batch(seed) for seed in range(_STEPS)]
    inputs = (base.params, base.masks, windows)
    inputs_before = _copy(inputs)

    def run(bundle: Bundle, folder: Path | None = None) -> Bundle:
        return passes.run(bundle, windows, steps, folder=folder, progress=False)

    def logits(bundle: Bundle) -> Tensor:
        return bundle.model.apply(bundle.params, windows[0]["inputs"])

    def assert_same(found: Bundle, expected: Bundle) -> None:
        _assert_close((found.params, found.masks), (expected.params, expected.masks), 0)

    with _law("A pass changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
        whole = run(base)
        _assert_close(inputs, inputs_before, 0)
        assert_same(run(base), whole)
    with _law("A pass gives finite weights"):
        _assert_finite(whole.params)
    with _law("A pruned weight is exactly zero"):
        for name, live in weight_masks(whole.masks).items():
            assert not whole.params[name][~live].any(), f"a masked weight of {name} is not zero"
    with tempfile.TemporaryDirectory() as scratch:
        with _law("Passes that are stopped after any block, and resumed, give the same bits"):
            for blocks in range(1, len(base.decoder.layout) + 1):
                folder = Path(scratch, f"blocks-{blocks}")
                list(islice(passes.by_block(base, windows, steps, folder=folder, progress=False), blocks))
                assert_same(run(base, folder), whole)
        with _law("What is saved computes what was in memory"):
            io.save(Path(scratch, "model"), whole, dtype="float32")
            _assert_close(logits(io.load(Path(scratch, "model"))), logits(whole), 1e-4)


def _check_step(step: Step, base: Bundle, tolerance: float, steps: int) -> None:
    _check_each_step(step, step.init(_copy(base.params)), tolerance, steps)
    start = step.init(base.params)
    expected = _trained(step, start)
    with _law("The donated step agrees with the pure one. Is `leafwise` true of it?"):
        # Unlike single steps from a copy, a run of them shows state that shares its memory.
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
            by_name = dict(zip(names, leaves, strict=True))
            return _trained(step, tree.map_named(lambda name, _: by_name[name], start))[0].params

        both = torch.vmap(params_after)(*tree.named(tree.stack([start, start])).values())
        _assert_close(tree.map(lambda leaf: leaf[1], both), expected[0].params, tolerance)
    _check_edits(step, base)


def _check_each_step(step: Step, state: TrainState, tolerance: float, steps: int) -> None:
    """Compares single steps from one state, since over a long run the two ways' rounding would drift apart."""
    for number in range(steps):
        batch, before = _batch(number), _copy(state)
        with _law("A pure step changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
            expected = step(state, batch)
            _assert_close(state, before, 0)
            _assert_close(step(state, batch), expected, 0)
        with _law("The donated step agrees with the pure one. Is `leafwise` true of it?"):
            _assert_close(step(before, batch, donate=True), expected, tolerance)
        state = expected[0]
        if number < _STEPS:  # later, a learning rate that is too high for this decoder may show
            with _law("Training stays finite"):
                _assert_finite(state.params)


def _check_edits(step: Step, base: Bundle) -> None:
    assert base.axes
    before = _trained(step, step.init(base.params), 2)[0]
    unedited, steps = _trained(step, before)[0], 2 + 2 * _STEPS

    def assert_trains_on(state: TrainState) -> None:
        state = _trained(step, state, steps)[0]
        # State may hold an infinity or a NaN on purpose, so only what the edit has caused counts.
        finite = {name for name, leaf in tree.named(unedited).items() if leaf.isfinite().all()}
        _assert_finite({name: leaf for name, leaf in tree.named(state).items() if name in finite})
        assert not state.skipped, "a step was skipped, since its loss or gradient was not finite"

    with _law("A cut carries the state. Does state of another shape declare its `axes`?"):
        cut = prune.cut(base.axes, before, [("mlp.0", 3), ("residual", 5)])
        assert_trains_on(prune.slice_dead(base.axes, cut))
    with _law("Training goes on under masks. Does state that must not be zero declare its `fills`?"):
        assert_trains_on(cut)
        assert_trains_on(sparse.with_masks(before, sparse.random_masks(base.params, 0.5)))


def _check_derivative(step: Step, base: Bundle, tolerance: float) -> None:
    """Holds the derivative of a few steps' move, by the starting parameters, against finite differences."""
    direction, readout = (tree.normal_like(random.key(seed), base.params) for seed in (1, 2))

    def move(distance: Tensor) -> Tensor:
        params = tree.axpy(distance, direction, base.params)
        return tree.inner(readout, tree.sub(_trained(step, step.init(params))[0].params, params))

    origin = torch.zeros((), dtype=torch.float64)
    try:
        derivative = float(torch.func.grad(move)(origin))
    except InputError:
        return
    # No one distance suits all transforms: a long one crosses kinks, and a short one drowns in rounding.
    estimates = []
    for distance in _DIFFERENCES:
        estimates.append(float(move(origin + distance) - move(origin - distance)) / (2 * distance))
        if math.isclose(derivative, estimates[-1], rel_tol=tolerance, abs_tol=tolerance):
            return
    # The two estimates that agree best show how far any of them can be trusted.
    estimate, neighbour = min(pairwise(estimates), key=lambda pair: abs(pair[0] - pair[1]))
    error = abs(derivative - estimate)
    assert error <= 10 * abs(estimate - neighbour), f"grad gives {derivative:.6g}, and differences give {estimate:.6g}"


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
    found, expected = tree.named(found), tree.named(expected)
    # `torch.equal` is many times quicker, and settles most leaves.
    equal = {name for name in found.keys() & expected.keys() if torch.equal(found[name], expected[name])}
    found, expected = ({name: leaf for name, leaf in each.items() if name not in equal} for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _assert_finite(leaves: Tree) -> None:
    for name, leaf in tree.named(leaves).items():
        assert leaf.isfinite().all(), f"{name} is not finite"


@contextmanager
def _same_rng() -> Iterator[None]:
    before = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), before), "it drew from the global RNG. Draw from a key"


@contextmanager
def _law(law: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise AssertionError(f"A law is broken: {law}\n{error}") from error
