"""The step accumulates the gradient, masks it, runs the probes, clips, runs the optimizer and masks the result.

That order is stated once, in `Step._advance`. The modules `_pure` and `_donated` are the two modes that carry it out.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from functrain import autodiff, parallel, random, tree
from functrain import masks as masking
from functrain._runtime.paged import is_paged
from functrain.axes import Axes
from functrain.errors import InputError, require_among
from functrain.losses import Objective
from functrain.masks import Masks
from functrain.optim import Transform
from functrain.optim._scaling import clip_factor
from functrain.optim._transform import require_transform
from functrain.random import Key
from functrain.train import _donated, _pure
from functrain.train._batch_loss import BatchLoss, Gradient, as_metrics
from functrain.train._probe import Probe, View
from functrain.train._state import Metrics, TrainState, require_state
from functrain.train._structure_checks import StateCheck, require_like_params
from functrain.tree import Params, Scalar, Tree

_BUILT_IN_METRICS = ("step", "loss", "lr", "grad_norm", "clip_factor", "weight", "skipped")


@dataclass(frozen=True)
class Step:
    """A step maps a state and a batch to the next state and its metrics. `make_step` builds one, and explains it."""

    objective: Objective
    optimizer: Transform
    clip: Scalar | None
    axes: Axes | None
    probes: Mapping[str, Probe]
    frozen: frozenset[str]
    micro_batch_size: int | None
    gradient: Callable[[View], Tree] | None = None
    frozen_may_go: bool = False
    """With this, the params may lack frozen leaves, as they do once a cut has removed the blocks that had them."""
    _check: StateCheck = field(default_factory=StateCheck, init=False, repr=False, compare=False)

    def init(
        self, params: Tree, key: Key | int = 0, *, masks: Masks | None = None, buffers: Params | None = None
    ) -> TrainState:
        """Return the state before the first step. The tensors of `params` are not copied, unless masks change them."""
        _require_trainable(params, self._frozen_in(params))
        if (masks or buffers) and not isinstance(params, dict):
            raise InputError("Masks and buffers go by name, so the parameters must be a dict.")
        params = tree.map(lambda leaf: leaf.detach() if isinstance(leaf, torch.nn.Parameter) else leaf, params)
        masks = _fitted_masks(masks or {}, tree.named(params))
        params = masking.apply(self.axes, masks, params)

        trainable = self._trainable(params)
        device = tree.leaves(params)[0].device
        state = TrainState(
            step=torch.tensor(0, device=device),
            skipped=torch.tensor(0, device=device),
            key=_copy(random.key(key, device)),
            params=params,
            buffers=_copy(dict(buffers or {})),
            opt=_unshared(self.optimizer.init(trainable), params),
            masks=_copy(masks),
            probes=_unshared({name: probe.init(trainable) for name, probe in self.probes.items()}, params),
        )
        self._check.accept("the optimizer", state.opt, trainable)
        for name, probe_state in state.probes.items():
            self._check.accept(f"the probe {name!r}", probe_state, trainable)
        return state

    def __call__(
        self, state: TrainState, batch: Tree, *, donate: bool = False, due: Collection[str] | None = None
    ) -> tuple[TrainState, Metrics]:
        """Take one step. `due` names the probes that should measure, and by default all do.

        With `donate` the result is the same up to rounding, but it reuses the memory of `state`, which must not be used
        again, and the call cannot be transformed by `torch.func`.
        """
        if donate and autodiff.transforms_active():
            raise InputError("A donated step cannot run under grad, vmap or jvp. Call it without donate=True.")
        if parallel.size() > 1 and autodiff.transforms_active():
            raise InputError("A step that sums over ranks cannot run under grad, vmap or jvp. Use one process.")
        require_state(state)
        if is_paged(state.params):
            raise InputError("Paged weights cannot be trained. Load them without `paged`, or use `parallel.whole`.")
        self._require_made_for_this_step(state)
        if due is None:
            due = self.probes.keys()
        for name in due:
            require_among("probe of this step", name, self.probes)
        with torch.no_grad() if donate else nullcontext():
            return self._advance(state, batch, donate, due)

    def _advance(
        self, state: TrainState, batch: Tree, donate: bool, due: Collection[str]
    ) -> tuple[TrainState, Metrics]:
        mode = _donated if donate else _pure
        number = state.step + 1
        key = random.fold_in(state.key, number)
        # The caller's aliases are noted now, because the gradient makes aliases of its own.
        aliased_ids = _donated.aliased(state) if donate else set()

        loss = self._batch_loss(state, batch, key, donate)
        gradient = loss.gradient(self._trainable(state.params))
        if self.gradient:
            gradient = self._replaced_gradient(state, number, loss, gradient, donate)
        if donate:
            # The state is taken over only now, so that an objective that raises leaves the caller's state usable.
            gradient = gradient._replace(buffers=_copy(gradient.buffers))
            state = self._take_over(state, aliased_ids)
            loss = self._batch_loss(state, batch, key, donate)

        norm = tree.norm(gradient.grads)
        ok = norm.isfinite() & gradient.loss.isfinite() & (gradient.weight > 0)
        factor = torch.ones_like(norm) if self.clip is None else clip_factor(norm, self.clip)
        view = self._view(state, number, loss, gradient, factor)

        reported: Metrics = {}
        _add_metrics(reported, gradient.metrics, "The objective")
        probe_states = {}
        for name, probe in self.probes.items():
            probe_view = replace(view, due=name in due)
            probe_states[name], probe_metrics = mode.observe(probe, state.probes[name], probe_view, ok)
            source = f"The probe {name!r}"
            _add_metrics(reported, as_metrics(probe_metrics, source, like=norm), source)

        clipped = gradient.grads if self.clip is None else mode.scale(factor, gradient.grads)
        optimizer_key = random.fold_in(key, "optimizer")
        trainable, opt = mode.descend(self.optimizer, clipped, view, optimizer_key, loss.mask, ok)

        lr = tree.find(opt, "lr", torch.nan)
        metrics = {"loss": gradient.loss, "lr": lr, "grad_norm": norm, "clip_factor": factor, **reported}
        metrics = {name: torch.where(ok, value, torch.nan) for name, value in metrics.items()}
        state = state._replace(
            step=number,
            skipped=state.skipped + ~ok,
            params=self._with_trainable(state.params, trainable),
            buffers=mode.commit(ok, gradient.buffers, state.buffers),
            opt=opt,
            probes=probe_states,
        )
        return state, metrics | {"weight": gradient.weight, "skipped": state.skipped.clone()}

    def _batch_loss(self, state: TrainState, batch: Tree, key: Key, donate: bool) -> BatchLoss:
        mode = _donated if donate else _pure
        return BatchLoss(
            objective=self.objective,
            frozen={name: state.params[name] for name in self._frozen_in(state.params)},
            buffers=state.buffers,
            batch=batch,
            key=key,
            micro_batch_size=self.micro_batch_size,
            mask=partial(mode.mask, self.axes, state.masks, params=state.params),
            scale=mode.scale,
            first_order=donate,
        )

    def _view(self, state: TrainState, number: Tensor, loss: BatchLoss, gradient: Gradient, factor: Tensor) -> View:
        return View(
            step=number,
            params=self._trainable(state.params),
            grads=gradient.grads,
            clip_factor=factor,
            loss=gradient.loss,
            weight=gradient.weight,
            opt=state.opt,
            due=True,
            _loss=loss,
        )

    def _replaced_gradient(
        self, state: TrainState, number: Tensor, loss: BatchLoss, usual: Gradient, donate: bool
    ) -> Gradient:
        """Return the `usual` gradient with the result of the user's function in place of its `grads`."""
        assert self.gradient
        view = self._view(state, number, loss, usual, factor=torch.ones_like(usual.loss))
        grads = self.gradient(view)
        require_like_params(grads, view.params, "The step's `gradient`")
        if donate:  # The donated step masks and clips in place, and these tensors may be the user's.
            grads = _copy(grads)
        return usual._replace(grads=loss.mask(grads))

    def _take_over(self, state: TrainState, aliased_ids: set[int]) -> TrainState:
        """Take over the memory of the leaves that the step overwrites, which makes the caller's tensors unusable.

        The key, the masks and the frozen leaves stay usable, since older states share them.
        """
        written = {
            "step": state.step,
            "skipped": state.skipped,
            "params": self._trainable(state.params),
            "buffers": state.buffers,
            "opt": state.opt,
            "probes": state.probes,
        }
        claimed = _donated.take_over(written, aliased_ids)
        claimed["params"] = self._with_trainable(state.params, claimed["params"])
        return state._replace(**claimed)

    def _require_made_for_this_step(self, state: TrainState) -> None:
        """Raise if the state was made for another optimizer, other probes or other parameters."""
        _require_frozen_known(state.params, self._frozen_in(state.params))
        trainable = self._trainable(state.params)
        self._check.require("the optimizer", self.optimizer.init, state.opt, trainable)
        for name, probe in self.probes.items():
            if name not in state.probes:
                raise InputError(
                    f"The step has the probe {name!r}, but the state was made without it. Start from this step's "
                    "init, or add `probe.init(params)` to state.probes under that name."
                )
            self._check.require(f"the probe {name!r}", probe.init, state.probes[name], trainable)

    def _frozen_in(self, params: Tree) -> frozenset[str]:
        return self.frozen.intersection(params) if self.frozen_may_go else self.frozen

    def _trainable(self, params: Tree) -> Tree:
        """Return `params` without the frozen leaves."""
        if not self.frozen:
            return params
        return {name: leaf for name, leaf in params.items() if name not in self.frozen}

    def _with_trainable(self, params: Tree, trainable: Tree) -> Tree:
        """Return `params` with new trainable leaves, and the same frozen ones."""
        return {**params, **trainable} if self.frozen else trainable


def make_step(
    objective: Objective,
    optimizer: Transform,
    *,
    clip: Scalar | None = None,
    axes: Axes | None = None,
    probes: Mapping[str, Probe] | None = None,
    frozen: Collection[str] = (),
    micro_batch_size: int | None = None,
    gradient: Callable[[View], Tree] | None = None,
) -> Step:
    """Build the training step, `step(state, batch) -> (state, metrics)`. `step.init(params)` gives the first state.

    `clip` limits the gradient's global norm, `axes` is needed once units are pruned, and the leaves named in `frozen`
    get no gradient, moments or decay. A step is skipped if its loss or gradient is not finite, or if the batch's weight
    is zero. A skipped step changes only the counters `step` and `skipped`, and its metrics are NaN.

    The result of `gradient(view)` replaces the gradient, before clipping and the probes. The `View` holds the ordinary
    gradient, and can compute this batch's loss and gradient at other parameters. `probes` maps names to `Probe`s, and
    each probe's state is kept under its name in `state.probes`. The metrics are `loss`, `lr`, `grad_norm`,
    `clip_factor`, `weight` and `skipped`, plus those that the objective and the probes report.

    >>> step = make_step(lambda x, batch, key: ((x - batch).square().sum(), 1), ft.optim.sgdm(0.25, beta=0.0))
    >>> state, metrics = step(step.init(torch.zeros(2)), torch.tensor([2.0, 4.0]))
    >>> state.params, metrics["loss"]
    (tensor([1., 2.]), tensor(20.))
    """
    if not callable(objective):
        raise InputError(f"`objective` must be a function of (params, batch, key), not a {type(objective).__name__}.")
    require_transform(optimizer, "`optimizer`")
    if probes and not isinstance(probes, Mapping):
        raise InputError('`probes` must be a dict that names each probe, as in {"ema": probes.grad_ema()}.')
    if micro_batch_size is not None and micro_batch_size < 1:
        raise InputError(f"micro_batch_size must be at least 1, not {micro_batch_size}.")
    if isinstance(clip, int | float) and clip <= 0:
        raise InputError(f"clip must be positive, not {clip}. Pass None for no clipping.")
    for name, probe in (probes or {}).items():
        if not isinstance(probe, Probe):
            raise InputError(f"probes[{name!r}] is not a Probe. Wrap a function of the view in functrain.probes.probe.")
    return Step(objective, optimizer, clip, axes, dict(probes or {}), frozenset(frozen), micro_batch_size, gradient)


def _require_frozen_known(params: Tree, frozen: frozenset[str]) -> None:
    keys = params.keys() if isinstance(params, dict) else ()
    if unknown := frozen.difference(keys):
        raise InputError(f"frozen names {min(unknown)!r}, which is not a key of the parameters.")


def _require_trainable(params: Tree, frozen: frozenset[str]) -> None:
    _require_frozen_known(params, frozen)
    trainable = {name: leaf for name, leaf in tree.named(params).items() if name.split("/")[0] not in frozen}
    if not trainable:
        raise InputError("There is nothing to train: the parameters are empty, or all frozen.")
    for name, leaf in trainable.items():
        if not isinstance(leaf, Tensor) or leaf.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"The parameter {name!r} is {getattr(leaf, 'dtype', type(leaf).__name__)}. Trainable leaves must be "
                "fp32 or fp64 tensors, since narrower types swallow small updates. Set the model's compute type."
            )


def _fitted_masks(masks: Masks, params: Params) -> Masks:
    """Check the masks of single weights against their parameters, and shard each one if its parameter is sharded."""
    weight_masks = masking.weights(masks)
    if unknown := weight_masks.keys() - params.keys():
        raise InputError(f"There is a mask for {min(unknown)!r}, which is not a leaf of the parameters.")
    for name, mask in weight_masks.items():
        if mask.shape != params[name].shape or mask.dtype != torch.bool:
            raise InputError(f"The mask of {name!r} must be a boolean tensor in the shape of that parameter.")
    return dict(masks) | {name: parallel.like(mask, params[name]) for name, mask in weight_masks.items()}


def _copy(any_tree: Tree) -> Tree:
    return tree.map(torch.clone, any_tree)


def _unshared(state: Tree, params: Tree) -> Tree:
    """Return `state` with a copy in place of each leaf that is a parameter, or that it holds twice."""
    ids_in_use = {id(leaf) for leaf in tree.leaves(params)}

    def unshare(leaf: Tensor) -> Tree:
        is_shared = id(leaf) in ids_in_use
        ids_in_use.add(id(leaf))
        leaf = leaf.clone() if is_shared else torch.as_tensor(leaf)
        # A count that was made from a sharded parameter is a DTensor too, and `shard` turns it into a plain tensor.
        return parallel.shard(leaf) if parallel.is_sharded(leaf) else leaf

    return tree.map(unshare, state)


def _add_metrics(metrics: Metrics, more: Metrics, source: str) -> None:
    for name, value in more.items():
        if name in metrics or name in _BUILT_IN_METRICS:
            raise InputError(f"{source} reports {name!r}, and so does another part of the step. Rename one of them.")
        metrics[name] = parallel.whole(value)
