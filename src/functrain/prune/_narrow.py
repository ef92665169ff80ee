"""One shot of structured pruning, as a list of passes: score a branch, cut it, and refit what remains."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from functrain import passes
from functrain.errors import require_among
from functrain.losses import Batch
from functrain.masks import weights
from functrain.methods._widths import Widths
from functrain.models import Bundle, Decoder
from functrain.passes._cut import Score, require_sliceable
from functrain.passes._solver import RIDGE
from functrain.passes._taylor import taylor
from functrain.random import Key
from functrain.tree import Params


class Narrowed(NamedTuple):
    """What `narrow` returns."""

    params: Params
    masks: Params
    kept: dict[str, Tensor]
    """For each `kv_heads` or `mlp` axis whose branch was cut, the places of the channels that remain."""


def narrow(
    model: Decoder,
    params: Params,
    batches: Sequence[Batch],
    widths: Widths,
    *,
    score: Score | Literal["taylor"] = "acts",
    repair: bool = True,
    masks: Params | None = None,
    key: Key | int = 0,
    donate: bool = False,
    on_branch: Callable[[], object] = lambda: None,
) -> Narrowed:
    """Cut every layer down to `widths`, each keeping its own best heads and neurons, in their order.

    Each branch is scored on `batches` just before its cut, behind the blocks already cut; `taylor` needs the whole
    model, so it scores once, at the start. `repair` refits the matrix that ends a branch by least squares. Weight-level
    `masks` are cut along, and held. `shrink` scores and refits
    better, and can choose the widths. `score` is as in `passes.cut`, or `taylor`. `on_branch()` is called for each
    finished branch.
    """
    require_among("score", score, (*get_args(Score), "taylor"))
    require_sliceable(model, masks or {})
    scores = taylor(model, params, batches) if score == "taylor" else score
    method = [passes.cut(widths._asdict(), scores, key=key), *[passes.refit(ridge=RIDGE, drift=False)] * repair]
    bundle = Bundle(model, params, {}, masks=masks or {})
    for now in passes.by_block(bundle, batches, method, donate=donate, progress=False):
        for _ in model.layout[now.blocks - 1].branches:
            on_branch()
    return Narrowed(now.bundle.params, weights(now.bundle.masks), now.notes)
