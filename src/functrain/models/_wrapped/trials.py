"""Before a module is run in any other way than its own, a trial on made-up weights checks that this gives the same."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from functrain.errors import first_line
from functrain.models._decoder.cache import Cache
from functrain.models._wrapped.call import Call, Stop
from functrain.models._wrapped.made_up import are_close
from functrain.models._wrapped.quiet import quietly
from functrain.models._wrapped.trace import traced
from functrain.models._wrapped.wiring import Arguments

if TYPE_CHECKING:
    from functrain.models._wrapped.model import ModuleLM

Trial = TypeVar("Trial", bound=Callable[..., Any])


def once_for_each_module(trial: Trial) -> Trial:
    @wraps(trial)
    def remembered(model: "ModuleLM", *settings: Any) -> Any:
        results = model.skeleton.trials
        if (trial, settings) not in results:
            # In a new thread, none of the caller's modes hold, such as a `torch.func` transform or a default device.
            with ThreadPoolExecutor(1) as thread:
                results[trial, settings] = thread.submit(torch.no_grad()(trial), model, *settings).result()
        return results[trial, settings]

    return cast(Trial, remembered)


@once_for_each_module
def replay_obstacle(model: "ModuleLM") -> str:
    """Say where the blocks, run one by one, first depart from the module's own run. The text is empty if nowhere."""
    model, params = model.made_up()
    trace = traced(model, params, model.example)
    place = "what comes before its blocks"
    try:
        x, context = model.enter(params, {"inputs": model.example})
        for index, path in enumerate(model.wiring.blocks):
            place = f"block {index} ({path or model})"
            visits = trace.visits[path]
            if len(visits) > 1:
                return f"{place} runs {len(visits)} times in one pass"
            x = model.block(params, index, x, context)
            if visits[0].y is None or not are_close(x, visits[0].y):
                return f"{place} does not give alone what it gives in the whole model"
        place = f"what follows block {index}"
        if not are_close(model.head(params, x), trace.output):
            return f"{place} does not give the model's own logits"
    except Exception as error:
        return f"{place} does not run alone ({first_line(error)})"
    return ""


@once_for_each_module
def can_cache(model: "ModuleLM", padded: bool) -> bool:
    """Tell whether transformers' cache gives the module's own logits, on rows that are reordered and maybe `padded`."""
    if not model.is_stock or model.wiring.head is None:
        return False
    model, params = model.made_up()
    tokens = model.example
    padding = torch.tensor([0, 2 if padded else 0])
    expected = [model.apply(params, row[None, start:])[0, -1] for row, start in zip(tokens, padding, strict=True)]
    cache = Cache(padding, tokens.shape[1])
    rows = torch.tensor([1, 0, 1])
    try:
        with quietly():
            model.extend_cached(params, tokens[:, :-2], cache)
            model.extend_cached(params, tokens[:, -2:-1], cache)
            cache.select(rows)
            logits = model.extend_cached(params, tokens[rows, -1:], cache)
    except Exception:
        return False
    return are_close(logits, torch.stack(expected)[rows], 1e-3)


class _AtFirstBlock(Call):
    """This call stops at the first block, and tells whether autograd is on there."""

    def block(self, index: int, forward: Callable[..., Any], arguments: Arguments) -> Any:
        raise Stop(torch.is_grad_enabled())


@once_for_each_module
def has_own_backward_pass(model: "ModuleLM") -> bool:
    """Tell whether the blocks run outside of autograd, as reversible ones do. No gradient then reaches a leaf."""
    if not model.is_stock:
        return False
    model, params = model.made_up()
    with torch.enable_grad():
        return not _AtFirstBlock(model, params).module(model.example)
