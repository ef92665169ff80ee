"""The one step: accumulate gradients, mask, probe, clip, optimize, apply, mask."""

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
from functrain.train._batch_loss import BatchLoss, as_metrics
from functrain.train._ownership import StateCheck
from functrain.train._probe import Probe, View
from functrain.train._state import Metrics, TrainState, require_state
from functrain.tree import Params, Scalar, Tree

_OWN_METRICS = ("step", "loss", "lr", "grad_norm", "clip_factor", "weight", "skipped")


@dataclass(frozen=True)
class Step:
    """See `make_step`."""

    objective: Objective
    optimizer: Transform
    clip: Scalar | None
    axes: Axes | None
    probes: Mapping[str, Probe]
    frozen: frozenset[str]
    micro_batch_size: int | None
    gradient: Callable[[View], Tree] | None = None
    _check: StateCheck = field(default_factory=StateCheck, init=False, repr=False, compare=False)

    def init(
        self, params: Tree, key: Key | int = 0, *, masks: Masks | None = None, buffers: Params | None = None
    ) -> TrainState:
        """The state before the first step. It holds the tensors of `params` themselves, unless masks change them."""
        _require_trainable(params, self.frozen)
        if (masks or buffers) and not isinstance(params, dict):
            raise InputError("Masks and buffers go by name, so the parameters must be a dict.")
        params = tree.map(lambda leaf: leaf.detach() if isinstance(leaf, torch.nn.Parameter) else leaf, params)
        named = tree.named(params)
        if unknown := masking.weights(masks or {}).keys() - named.keys():
            raise InputError(f"There is a mask for {min(unknown)!r}, which is not a leaf of the parameters.")
        for name, live in masking.weights(masks or {}).items():
            if live.shape != named[name].shape or live.dtype != torch.bool:
                raise InputError(f"The mask of {name!r} must be a boolean tensor in the shape of that parameter.")
        masks = {k: parallel.like(v, named[k]) if isinstance(v, Tensor) else v for k, v in (masks or {}).items()}
        params = masking.apply(self.axes, masks, params)
        trainable, device = self._split(params)[0], tree.leaves(params)[0].device
        own = partial(tree.map, torch.clone)
        state = TrainState(
            step=torch.tensor(0, device=device),
            skipped=torch.tensor(0, device=device),
            key=own(random.key(key, device)),
            params=params,
            buffers=own(dict(buffers or {})),
            opt=_unshared(self.optimizer.init(trainable), params),
            masks=own(masks),
            probes=_unshared({name: probe.init(trainable) for name, probe in self.probes.items()}, params),
        )
        self._check.accept("the optimizer", state.opt, trainable)
        for name, probe_state in state.probes.items():
            self._check.accept(f"the probe {name!r}", probe_state, trainable)
        return state

    def __call__(
        self, state: TrainState, batch: Tree, *, donate: bool = False, due: Collection[str] | None = None
    ) -> tuple[TrainState, Metrics]:
        """Take one step. `due` names the probes that should measure; by default all do.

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
        self._require_own(state)
        for name in due or ():
            require_among("probe of this step", name, self.probes)
        with torch.no_grad() if donate else nullcontext():
            return self._advance(state, batch, donate, self.probes if due is None else due)

    def _require_own(self, state: TrainState) -> None:
        """Raises if the state was made for another optimizer, other probes or other parameters."""
        _require_frozen_known(state.params, self.frozen)
        trainable = self._split(state.params)[0]
        self._check.require("the optimizer", self.optimizer.init, state.opt, trainable)
        for name, probe in self.probes.items():
            if name not in state.probes:
                raise InputError(
                    f"The step has the probe {name!r}, but the state was made without it. Start from this step's "
                    f"init, or add `probe.init(params)` to state.probes under that name."
                )
            self._check.require(f"the probe {name!r}", probe.init, state.probes[name], trainable)

    def _advance(
        self, state: TrainState, batch: Tree, donate: bool, due: Collection[str]
    ) -> tuple[TrainState, Metrics]:
        way = _donated if donate else _pure
        number = state.step + 1
        key = random.fold_in(state.key, number)

        def bind(state: TrainState) -> tuple[Tree, BatchLoss]:
            trainable, frozen = self._split(state.params)
            mask: Callable[[Tree], Tree] = partial(way.mask, self.axes, state.masks, params=state.params)
            return trainable, BatchLoss(
                self.objective,
                frozen,
                state.buffers,
                batch,
                key,
                self.micro_batch_size,
                mask,
                way.scale,
                donate,
            )

        shared = _donated.aliased(state) if donate else set()  # before the gradient makes aliases of its own
        trainable, loss = bind(state)
        found = loss.gradient(trainable)
        if self.gradient:
            view = View(
                number,
                trainable,
                found.grads,
                torch.ones_like(found.loss),
                found.loss,
                found.weight,
                state.opt,
                True,
                loss,
            )
            replaced = _pure.like_params("The step's `gradient`", self.gradient(view), trainable)
            found = found._replace(grads=loss.mask(tree.map(torch.clone, replaced) if donate else replaced))
            del view, replaced
        if donate:  # only now, so that an objective that raises leaves the caller's state whole
            found = found._replace(buffers=tree.map(torch.clone, found.buffers))
            state = self._take_over(state, shared)
            trainable, loss = bind(state)

        norm = tree.norm(found.grads)
        ok = norm.isfinite() & found.loss.isfinite() & (found.weight > 0)
        factor = torch.ones_like(norm) if self.clip is None else clip_factor(norm, self.clip)
        view = View(number, trainable, found.grads, factor, found.loss, found.weight, state.opt, True, loss)

        metrics, probes = dict[str, Tensor](), {}
        _add_metrics(metrics, found.metrics, "The objective")
        for name, probe in self.probes.items():
            probes[name], measured = way.observe(probe, state.probes[name], replace(view, due=name in due), ok)
            source = f"The probe {name!r}"
            _add_metrics(metrics, as_metrics(measured, source, like=norm), source)

        clipped = found.grads if self.clip is None else way.scale(factor, found.grads)
        moved, opt = way.descend(self.optimizer, clipped, view, random.fold_in(key, "optimizer"), loss.mask, ok)
        own = {
            "loss": found.loss,
            "lr": tree.find(opt, "lr", torch.nan),
            "grad_norm": norm,
            "clip_factor": factor,
        }
        metrics = {name: torch.where(ok, value, torch.nan) for name, value in (own | metrics).items()}
        state = state._replace(
            step=number,
            skipped=state.skipped + ~ok,
            params=self._join(state.params, moved),
            buffers=way.commit(ok, found.buffers, state.buffers),
            opt=opt,
            probes=probes,
        )
        return state, metrics | {"weight": found.weight, "skipped": state.skipped.clone()}

    def _take_over(self, state: TrainState, shared: set[int]) -> TrainState:
        """Claim what the step writes. The key, masks and frozen leaves stay usable, since older states share them."""
        written = state._replace(params=self._split(state.params)[0])._asdict()
        taken = _donated.take_over(
            {name: part for name, part in written.items() if name not in ("key", "masks")}, shared
        )
        return state._replace(**taken | {"params": self._join(state.params, taken["params"])})

    def _join(self, params: Tree, trainable: Tree) -> Tree:
        return {**params, **trainable} if self.frozen else trainable

    def _split(self, params: Tree) -> tuple[Tree, Params]:
        """The trainable leaves and the frozen ones."""
        if not self.frozen:
            return params, {}
        return {k: v for k, v in params.items() if k not in self.frozen}, {k: params[k] for k in self.frozen}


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
    """The training step `step(state, batch) -> (state, metrics)`, with `step.init(params, key)` for the first state.

    `clip` limits the gradient's global norm, `axes` is needed once units are pruned, and the leaves named in `frozen`
    get no gradient, moments or decay. A step with a non-finite loss or gradient, or with no weight, moves only the step
    and the skip count, and its metrics are NaN.

    `gradient(view)` replaces the gradient, before clipping and the probes. The `View` has the usual one, and gives the
    loss and gradient of this batch at any other point. `probes` names each `Probe`, whose state stands under that name
    in `state.probes`. The metrics are `loss`, `lr`, `grad_norm`, `clip_factor`, `weight` and `skipped`, with those of
    the objective and the probes.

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
    if unknown := frozen - (params.keys() if isinstance(params, dict) else set()):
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


def _unshared(state: Tree, params: Tree) -> Tree:
    """`state` with a copy in place of each leaf that is a parameter, or that it holds twice."""
    seen = {id(leaf) for leaf in tree.leaves(params)}

    def own(leaf: Tensor) -> Tensor:
        shared = id(leaf) in seen
        seen.add(id(leaf))
        # A count that was made from a sharded parameter is a DTensor too.
        found: Tensor = leaf.clone() if shared else torch.as_tensor(leaf)
        return parallel.shard(found) if parallel.is_sharded(found) else found

    return tree.map(own, state)


def _add_metrics(metrics: Metrics, more: Metrics, source: str) -> None:
    for name, value in more.items():
        if name in metrics or name in _OWN_METRICS:
            raise InputError(f"{source} reports {name!r}, and so does another part of the step. Rename one of them.")
        metrics[name] = parallel.whole(value)
