"""These functions check your own transform, probe or pass against the library's laws, for use in your tests.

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
from functrain.optim._transform import checked_update
from functrain.passes import Pass, Site
from functrain.train import Probe, Step, TrainState, make_step
from functrain.tree import Tree

__all__ = ["check_pass", "check_probe", "check_transform"]

_STEPS = 4
_FINITE_DIFFERENCE_DISTANCES = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3)


def check_transform(transform: Transform, *, tolerance: float = 1e-5, steps: int = 110) -> None:
    """Check a transform on a small decoder in fp64, with dense weights, masked ones and cut units.

    It raises at the first law that `transform` breaks. `tolerance` is for rounding. Purity and `leafwise` are checked
    at each of `steps` steps, so give more if the transform does something at a longer interval. A transform that
    refuses the decoder's parameters, as `optim.muon` does outside a `partition`, raises its own `InputError`.
    """
    base = _small_decoder()
    step = make_step(losses.next_token(base.model), transform, axes=base.axes)
    # This runs outside any law, so that a mistake which the transform or the step can name keeps its own message.
    grads = _copy(base.params)
    params = _copy(base.params)
    checked_update(transform, grads, step.init(params).opt, params, torch.tensor(1), random.key(0))
    with _law("A transform is a pure function that keeps its trees' structure"):
        optim.require_pure(transform, base.params)
    _check_step(step, base, tolerance, steps)
    with _law("A pruned weight is exactly zero after every step"):
        masks = sparse.random_masks(base.params, 0.5)
        for donate in (False, True):
            start = step.init(_copy(base.params), masks=masks)
            weights = _trained(step, start, donate=donate).averaged().params
            assert not any(weights[name][~live].any() for name, live in masks.items()), "a masked weight moved"
    with _law("A derivative through the step is exact, or is refused. Is something detached?"):
        _check_derivative(step, base, tolerance)


def check_probe(probe: Probe, *, tolerance: float = 1e-5, steps: int = 12) -> None:
    """Check a probe on a small decoder that trains with AdamW, whose update is recorded.

    It raises at the first law that `probe` breaks. `tolerance` and `steps` are as in `check_transform`.
    """
    base = _small_decoder()
    optimizer = optim.record_update(optim.adamw(0.01, eps=1e-4))
    plain = make_step(losses.next_token(base.model), optimizer, axes=base.axes)
    step = make_step(plain.objective, optimizer, axes=base.axes, probes={"probe": probe})
    # This runs outside any law, so that a mistake which the step can name keeps its own message.
    step(step.init(_copy(base.params)), _batch(0))
    with _law("A probe does not change the trajectory"):
        for donate in (False, True):
            probed = _trained(step, step.init(_copy(base.params)), steps, donate)
            alone = _trained(plain, plain.init(_copy(base.params)), steps, donate)
            _assert_equal((probed.params, probed.opt), (alone.params, alone.opt))
    with _law("A probe that is not due keeps the form of its state"):
        step(step.init(_copy(base.params)), _batch(0), due=())
    _check_step(step, base, tolerance, steps)


def check_pass(method: Pass | Callable[[Site], Site] | Sequence[Pass], *, model: str | Bundle = "tiny-llama") -> None:
    """Check one pass or a list of them, on a built-in size or a bundle. `method` is what `passes.run` takes."""
    base = io.load(model) if isinstance(model, str) else model
    methods = [method] if isinstance(method, Pass) or callable(method) else method
    windows = [_batch(seed) for seed in range(_STEPS)]
    inputs = (base.params, base.masks, windows)
    inputs_before = _copy(inputs)

    def run(bundle: Bundle, folder: Path | None = None) -> Bundle:
        return passes.run(bundle, windows, methods, folder=folder, progress=False)

    def logits(bundle: Bundle) -> Tensor:
        return bundle.model.apply(bundle.params, windows[0]["inputs"])

    def assert_same(actual: Bundle, expected: Bundle) -> None:
        _assert_equal((actual.params, actual.masks), (expected.params, expected.masks))

    with _law("A pass changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
        result = run(base)
        _assert_equal(inputs, inputs_before)
        assert_same(run(base), result)
    with _law("A pass gives finite weights"):
        _assert_finite(result.params)
    with _law("A pruned weight is exactly zero"):
        for name, live in weight_masks(result.masks).items():
            assert not result.params[name][~live].any(), f"a masked weight of {name} is not zero"
    with tempfile.TemporaryDirectory() as scratch:
        with _law("Passes that are stopped after any block, and resumed, give the same bits"):
            for blocks in range(1, len(base.decoder.layout) + 1):
                folder = Path(scratch, f"blocks-{blocks}")
                list(islice(passes.by_block(base, windows, methods, folder=folder, progress=False), blocks))
                assert_same(run(base, folder), result)
        with _law("What is saved computes what was in memory"):
            io.save(Path(scratch, "model"), result, dtype="float32")
            _assert_close(logits(io.load(Path(scratch, "model"))), logits(result), 1e-4)


def _check_step(step: Step, base: Bundle, tolerance: float, steps: int) -> None:
    """Check the laws that hold for any step, whichever transform and probes it has."""
    _check_each_step(step, step.init(_copy(base.params)), tolerance, steps)
    start = step.init(base.params)
    expected, expected_metrics = _trained_with_metrics(step, start)

    with _law("The donated step agrees with the pure one. Is `leafwise` true of it?"):
        # Single steps from a copy cannot show that two leaves of the state share their memory, but a run of steps can.
        _assert_close(_trained_with_metrics(step, _copy(start), donate=True), (expected, expected_metrics), tolerance)

    with _law("Micro-batches change only rounding"):
        _assert_close(_trained(replace(step, micro_batch_size=2), start).params, expected.params, tolerance)

    with _law("Stopping and resuming gives the same bits"), tempfile.TemporaryDirectory() as scratch:
        io.save_checkpoint(Path(scratch, "saved"), _trained(step, start, 2))
        saved_leaves = tree.named(io.load_checkpoint(Path(scratch, "saved")).state)
        _assert_equal(_trained(step, _with_leaves(start, saved_leaves)), expected)

    with _law("The step composes with vmap. Does it branch on a tensor's value?"):
        names = list(tree.named(start))

        def params_after(*leaves: Tensor) -> Tree:
            return _trained(step, _with_leaves(start, dict(zip(names, leaves, strict=True)))).params

        two_starts = tree.named(tree.stack([start, start]))
        two_results = torch.vmap(params_after)(*two_starts.values())
        _assert_close(tree.map(lambda leaf: leaf[1], two_results), expected.params, tolerance)

    _check_edits(step, base)


def _check_each_step(step: Step, state: TrainState, tolerance: float, steps: int) -> None:
    """Compare the pure and the donated step one step at a time. Over a long run their rounding would drift apart."""
    for number in range(steps):
        batch = _batch(number)
        copy = _copy(state)
        with _law("A pure step changes neither its inputs nor the global RNG, and keeps no state"), _same_rng():
            expected = step(state, batch)
            _assert_equal(state, copy)
            _assert_equal(step(state, batch), expected)
        with _law("The donated step agrees with the pure one. Is `leafwise` true of it?"):
            _assert_close(step(copy, batch, donate=True), expected, tolerance)
        state, _ = expected
        # Later steps may diverge merely because the learning rate is too high for this decoder.
        if number < _STEPS:
            with _law("Training stays finite"):
                _assert_finite(state.params)


def _check_edits(step: Step, base: Bundle) -> None:
    """Check that training goes on after units are cut, and after single weights are masked."""
    assert base.axes
    before_edit = _trained(step, step.init(base.params), 2)
    # A state may hold an infinity or a NaN on purpose, so only the leaves that stay finite without an edit count.
    unedited = _trained(step, before_edit)
    finite_names = {name for name, leaf in tree.named(unedited).items() if leaf.isfinite().all()}

    def assert_training_goes_on(state: TrainState) -> None:
        state = _trained(step, state, 2 + 2 * _STEPS)
        _assert_finite({name: leaf for name, leaf in tree.named(state).items() if name in finite_names})
        assert not state.skipped, "a step was skipped, since its loss or gradient was not finite"

    with _law("A cut carries the state. Does state of another shape declare its `axes`?"):
        cut = prune.cut(base.axes, before_edit, [("mlp.0", 3), ("residual", 5)])
        assert_training_goes_on(prune.slice_dead(base.axes, cut))
    with _law("Training goes on under masks. Does state that must not be zero declare its `fills`?"):
        assert_training_goes_on(cut)
        assert_training_goes_on(sparse.with_masks(before_edit, sparse.random_masks(base.params, 0.5)))


def _check_derivative(step: Step, base: Bundle, tolerance: float) -> None:
    """Compare a derivative through a few steps with finite differences.

    The starting parameters are shifted along one random direction, and their movement is read along another.
    """
    direction = tree.normal_like(random.key(1), base.params)
    readout = tree.normal_like(random.key(2), base.params)

    def movement(distance: Tensor) -> Tensor:
        params = tree.axpy(distance, direction, base.params)
        trained = _trained(step, step.init(params))
        return tree.inner(readout, tree.sub(trained.params, params))

    origin = torch.zeros((), dtype=torch.float64)
    try:
        derivative = float(torch.func.grad(movement)(origin))
    except InputError:  # The law allows a transform to refuse.
        return

    # No one distance suits all transforms: a long one crosses kinks, and a short one drowns in rounding.
    estimates = []
    for distance in _FINITE_DIFFERENCE_DISTANCES:
        estimate = float(movement(origin + distance) - movement(origin - distance)) / (2 * distance)
        if math.isclose(derivative, estimate, rel_tol=tolerance, abs_tol=tolerance):
            return
        estimates.append(estimate)

    # The two estimates that agree best show how far any of them can be trusted.
    estimate, neighbour = min(pairwise(estimates), key=lambda pair: abs(pair[0] - pair[1]))
    error = abs(derivative - estimate)
    assert error <= 10 * abs(estimate - neighbour), f"grad gives {derivative:.6g}, and differences give {estimate:.6g}"


def _small_decoder() -> Bundle:
    """Return a decoder of one block in fp64, with noise added to its fresh weights."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    base = io.load({"model_type": "llama", "vocab_size": 16, "max_position_embeddings": 16, **sizes})
    params = tree.map(Tensor.double, base.params)
    noise = tree.normal_like(random.key(0), params)
    return replace(base, params=tree.axpy(0.2, noise, params))


def _batch(seed: int) -> losses.Batch:
    return losses.token_batch(random.uniform(random.key(seed), (4, 9)) * 16)


def _trained(step: Step, state: TrainState, steps: int = _STEPS, donate: bool = False) -> TrainState:
    return _trained_with_metrics(step, state, steps, donate)[0]


def _trained_with_metrics(
    step: Step, state: TrainState, steps: int = _STEPS, donate: bool = False
) -> tuple[TrainState, Tree]:
    """Train until the state has taken `steps` steps, and return it with the last step's metrics."""
    # Under `grad` or `vmap`, `state.step` cannot be read. The checks that use them all start from a fresh state.
    steps_taken = 0 if autodiff.transforms_active() else int(state.step)
    metrics: Tree = {}
    for number in range(steps_taken, steps):
        state, metrics = step(state, _batch(number), donate=donate)
    return state, metrics


def _copy(any_tree: Tree) -> Tree:
    return tree.map(torch.clone, any_tree)


def _with_leaves(any_tree: Tree, leaves_by_name: dict[str, Tensor]) -> Tree:
    return tree.map_named(lambda name, _: leaves_by_name[name], any_tree)


def _assert_equal(actual: Tree, expected: Tree) -> None:
    _assert_close(actual, expected, tolerance=0)


def _assert_close(actual: Tree, expected: Tree, tolerance: float) -> None:
    actual = tree.named(actual)
    expected = tree.named(expected)
    # `torch.equal` is many times quicker than `assert_close`, and settles most leaves.
    for name in actual.keys() & expected.keys():
        if torch.equal(actual[name], expected[name]):
            del actual[name], expected[name]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _assert_finite(leaves: Tree) -> None:
    for name, leaf in tree.named(leaves).items():
        assert leaf.isfinite().all(), f"{name} is not finite"


@contextmanager
def _same_rng() -> Iterator[None]:
    """Assert that the code inside does not draw from torch's global generator."""
    before = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), before), "it drew from the global RNG. Draw from a key"


@contextmanager
def _law(law: str) -> Iterator[None]:
    """Turn a failure inside into an `AssertionError` that names this law."""
    try:
        yield
    except (AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise AssertionError(f"A law is broken: {law}\n{error}") from error
