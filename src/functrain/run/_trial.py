"""A few trial steps, which tell whether a learning rate harms a pretrained model."""

import logging
from collections.abc import Callable

from functrain.data import Data
from functrain.evaluate import perplexity
from functrain.models import Bundle
from functrain.progress import bar
from functrain.train import Step
from functrain.tree import Params

log = logging.getLogger("functrain")

_STEPS = 3
_WINDOWS = 4
_TOLERATED_RISE = 0.1  # of the loss, in nats
_BACK_OFF_FACTOR = 3
_MOST_BACK_OFFS = 4


def safe_lr(
    step_at: Callable[[float], Step],
    bundle: Bundle,
    data: Data,
    lr: float,
    *,
    min_lr: float = 0.0,
    key: int = 0,
    progress: bool = False,
) -> float:
    """Return `lr`, or a lower rate if three steps at `lr` raise the model's loss by more than 0.1.

    Adam moves each weight by about the rate, whatever that does to the output. So a rate that suits one model ruins
    another whose activations are larger. After each failed trial the rate is divided by three, at most four times, and
    never to below `min_lr`. After a fourth failure the next lower rate is returned without a trial.

    `step_at(rate)` builds the training step with a constant rate. A trial trains a copy of `bundle` from the seed
    `key`, and reads only the training rows of `data`. `progress` shows a bar for each trial.

    >>> base = ft.load("tiny-llama")
    >>> data = ft.data.prepare("builtin:python", base.tokenizer, length=16, batch_size=2)
    >>> def step_at(rate):
    ...     return ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(rate))
    >>> safe_lr(step_at, base, data, 1e-4), safe_lr(step_at, base, data, 1.0) < 1.0
    (0.0001, True)
    """
    windows = data.calibration(min(_WINDOWS, data.rows or _WINDOWS))

    def loss_of(weights: Params) -> float:
        return perplexity(bundle.model, weights, windows)["loss"]

    limit = loss_of(bundle.params | bundle.buffers) + _TOLERATED_RISE

    def passes_trial(rate: float) -> bool:
        step = step_at(rate)
        params = {name: leaf if name in bundle.frozen else leaf.clone() for name, leaf in bundle.params.items()}
        state = step.init(params, key, masks=bundle.masks, buffers=bundle.buffers)
        cursor = None
        with bar(f"Trying a learning rate of {rate:g}", _STEPS, visible=progress) as advance:
            for _ in range(_STEPS):
                batch, cursor = data.source(cursor)
                state, _metrics = step(state, batch, donate=True)
                loss = loss_of(state.params | state.buffers)
                advance(note=f"loss {loss:.4f}")
                if not loss <= limit:  # a NaN fails too
                    return False
        return True

    rate = lr
    for _ in range(_MOST_BACK_OFFS):
        if passes_trial(rate):
            break
        two_digits = float(f"{rate / _BACK_OFF_FACTOR:.2g}")
        rate = max(two_digits, min_lr)
    if rate != lr:
        log.info(f"Trial steps at the usual learning rate of {lr:g} raise the loss. This run takes {rate:g}.")
    return rate
