"""The one table of the scores by which `prune.shrink`, `prune.gradual` and the pass `narrow` rank units.

A score is a name from `SCORES`, or a user's function of `(axes, kind, state)`. Such a function returns, for each axis
of that kind, one number for each stored unit. The lowest go first.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from functrain import parallel, random
from functrain.axes import Axes
from functrain.errors import InputError, require_among
from functrain.losses import Batch
from functrain.masks import Masks
from functrain.models import Model
from functrain.passes._calibration import Calibration
from functrain.passes._channels import branches_of, head_scores, number_of, shape_of, sum_by_channel, weights_of
from functrain.passes._fisher import fisher
from functrain.passes._site import Site, branch_at
from functrain.passes._taylor import taylor
from functrain.passes._weight_scores import attribution, magnitude, random_scores
from functrain.random import Key
from functrain.train import TrainState
from functrain.tree import Params

Scores: TypeAlias = dict[str, Tensor]
ScoreName: TypeAlias = Literal["fisher", "taylor", "acts", "attribution", "magnitude", "random"]
ScoreFunction: TypeAlias = Callable[[Axes, str, TrainState], Scores]
Score: TypeAlias = ScoreName | ScoreFunction


class Need(Enum):
    """A score may need one of these beside the weights."""

    ACTIVATIONS = "the activations on calibration windows"
    GRADIENTS = "a backward pass over calibration windows"
    GRADIENT_AVERAGE = "the gradient average of a training run"


@dataclass(frozen=True)
class Evidence:
    """This is what a score of the whole model may read. A backward pass is run only once, for all kinds of axis."""

    axes: Axes
    state: TrainState
    key: Key
    calibration: tuple[Model, Sequence[Batch]] | None = None
    progress: bool = False

    @property
    def model(self) -> Model:
        assert self.calibration
        return self.calibration[0]

    @property
    def windows(self) -> Sequence[Batch]:
        assert self.calibration
        return self.calibration[1]

    @cached_property
    def fisher(self) -> Scores:
        return fisher(self.model, self.state.params, self.windows, key=self.key, progress=self.progress)

    @cached_property
    def taylor(self) -> Scores:
        return taylor(self.model, self.state.params, self.windows)


class Scorer(NamedTuple):
    """This is a row of `SCORES`.

    Training removes whole units of an axis. A one-shot cut ranks the channels of a branch instead, so that each KV
    group can keep its own best heads, and each expert its own best neurons. It gets those scores in one of two ways.
    """

    of_units: Callable[[Evidence, str], Scores]
    """It scores the units of each axis of a kind."""
    channels_in_advance: Callable[[Evidence], Scores] | None = None
    """It scores the channels of all branches before the first is cut, each under the branch's first axis."""
    channels_at_site: Callable[[Site, Key], Tensor] | None = None
    """It scores the channels of one branch when the driver reaches it, after the earlier branches have been cut."""
    need: Need | None = None
    kinds: Collection[str] | None = None
    """It can rank only these kinds of axis. None stands for any kind."""


def _fisher_of_units(evidence: Evidence, kind: str) -> Scores:
    return {axis: evidence.fisher[axis] for axis in evidence.axes.of_kind(kind)}


def _fisher_of_channels(evidence: Evidence) -> Scores:
    scores = {}
    for branch in branches_of(evidence.model):
        axis = branch.axes[0]
        if branch.kind == "attention":  # All channels of a head get the head's score.
            heads = evidence.fisher[f"heads.{number_of(axis)}"]
            scores[axis] = heads[..., None].repeat(1, 1, evidence.axes.known["head_dim"])
        else:
            scores[axis] = evidence.fisher[f"neurons.{number_of(axis)}" if branch.router else axis]
    return scores


def _taylor_of_units(evidence: Evidence, kind: str) -> Scores:
    return _units_from_channels(evidence.axes, kind, evidence.taylor)


def _taylor_of_channels(evidence: Evidence) -> Scores:
    return dict(evidence.taylor)


def _acts_of_units(evidence: Evidence, kind: str) -> Scores:
    # An expert's score is the energy of its output, which `fisher` also computes.
    if kind == "experts":
        return {axis: evidence.fisher[axis.replace("experts", "outputs")] for axis in evidence.axes.of_kind(kind)}
    model = evidence.model
    params = evidence.state.params
    calibration = Calibration(model, params, evidence.windows)
    channels = {}
    for branch in branches_of(model):
        norms = calibration.statistics(params, branch.writer, gram=False).squares.sqrt()
        channels[branch.axes[0]] = norms.view(shape_of(model.axes, branch, params))
    return _units_from_channels(evidence.axes, kind, channels)


def _acts_at_site(site: Site, key: Key) -> Tensor:
    return site.statistics.squares.sqrt()


def _attribution_of_units(evidence: Evidence, kind: str) -> Scores:
    state = evidence.state
    if "ema" not in state.probes:
        raise InputError('Attribution needs a gradient average: make_step(probes={"ema": probes.grad_ema()}).')
    return attribution(evidence.axes, kind, state.params, state.probes["ema"])


def _magnitude_of_units(evidence: Evidence, kind: str) -> Scores:
    return magnitude(evidence.axes, kind, evidence.state.params)


def _magnitude_at_site(site: Site, key: Key) -> Tensor:
    squares = {name: site.params[name].square() for name in weights_of(branch_at(site))}
    return sum_by_channel(site.model.axes, branch_at(site), squares).sqrt()


def _random_of_units(evidence: Evidence, kind: str) -> Scores:
    return random_scores(evidence.axes, kind, evidence.state.params, evidence.key, evidence.state.masks)


def _random_at_site(site: Site, key: Key) -> Tensor:
    key = random.fold_in(key, branch_at(site).axes[0])
    if site.expert is not None:
        key = random.fold_in(key, site.expert)
    return random.uniform(key, shape_of(site.model.axes, branch_at(site), site.params))


def _units_from_channels(axes: Axes, kind: str, channels: Scores) -> Scores:
    """Sum the scores of each layer's channels into those of its units of one kind."""
    scores = {}
    for axis in axes.of_kind(kind):
        layer = number_of(axis)
        if kind in ("kv_heads", "group"):
            heads = head_scores(channels[f"kv_heads.{layer}"])
            scores[axis] = heads.sum(1) if kind == "kv_heads" else heads.sum(0)
        else:
            neurons = torch.atleast_2d(channels[f"mlp.{layer}"])  # a dense MLP counts as one expert
            scores[axis] = neurons.sum(1) if kind == "experts" else neurons.sum(0)
    return scores


_INNER_KINDS = ("mlp", "kv_heads", "group", "experts")

SCORES: dict[str, Scorer] = {
    "fisher": Scorer(
        _fisher_of_units,
        channels_in_advance=_fisher_of_channels,
        need=Need.GRADIENTS,
        kinds=(*_INNER_KINDS, "residual"),
    ),
    "taylor": Scorer(
        _taylor_of_units, channels_in_advance=_taylor_of_channels, need=Need.GRADIENTS, kinds=_INNER_KINDS
    ),
    "acts": Scorer(_acts_of_units, channels_at_site=_acts_at_site, need=Need.ACTIVATIONS, kinds=_INNER_KINDS),
    "attribution": Scorer(_attribution_of_units, need=Need.GRADIENT_AVERAGE),
    "magnitude": Scorer(_magnitude_of_units, channels_at_site=_magnitude_at_site),
    "random": Scorer(_random_of_units, channels_at_site=_random_at_site),
}


def require_score(score: Score, lacking: Mapping[Need, str], kinds: Collection[str] = ()) -> None:
    """Raise unless the score can rank these `kinds` of axis for a caller.

    `lacking` maps each `Need` that the caller cannot meet to the advice that the error message should give.
    """
    if callable(score):
        return
    require_among("score", score, SCORES)
    scorer = SCORES[score]
    if scorer.need and scorer.need in lacking:
        raise InputError(f"The {score} score needs {scorer.need.value}. {lacking[scorer.need]}")
    for kind in kinds:
        if scorer.kinds and kind not in scorer.kinds:
            raise InputError(f"The {score} score cannot rank the {kind} axis. It ranks: {', '.join(scorer.kinds)}.")


def unit_scores(score: Score, evidence: Evidence, kind: str) -> Scores:
    """Return the scores of the units of each axis of a kind. They are the same on all ranks."""
    scores = score(evidence.axes, kind, evidence.state) if callable(score) else SCORES[score].of_units(evidence, kind)
    shared: Scores = parallel.from_first(parallel.whole(scores))
    return shared


def require_unit_scores(scores: Mapping[str, Tensor], axis: str, size: int) -> None:
    """Raise unless a user's scores have a number for each of the `size` units of an axis."""
    if axis not in scores or scores[axis].shape != (size,) or scores[axis].isnan().any():
        raise InputError(f"The score must give a number for each of the {size} units of {axis}, and no NaN.")


def untrained_state(params: Params, masks: Masks, key: Key) -> TrainState:
    """Return the state that a score sees outside of training. It has no optimizer's state and no probes."""
    zero = torch.zeros((), dtype=torch.int64, device=key.device)
    return TrainState(
        step=zero, skipped=zero.clone(), key=key, params=params, buffers={}, opt={}, masks=masks, probes={}
    )
