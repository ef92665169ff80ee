"""A wrapped module's random draws become a function of a key."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from functrain import random
from functrain.random import Key


class _KeyedDropout(TorchFunctionMode):
    """This replaces `dropout` with the keyed one, which works under `vmap` and does not depend on micro-batches."""

    def __init__(self, key: Key) -> None:
        super().__init__()
        self._keys = (random.fold_in(key, site) for site in itertools.count())

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._dropout if func is functional.dropout else func)(*args, **(kwargs or {}))

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not p:
            return input
        dropped = random.dropout(next(self._keys), input, p)
        return input.copy_(dropped) if inplace else dropped


@contextmanager
def keyed_randomness(key: Key) -> Iterator[None]:
    """Make the random draws within this context depend only on `key`.

    Dropout draws from `key` directly. Everything else draws from torch's generator, which is seeded from `key` and
    restored afterwards.
    """
    with torch.random.fork_rng(devices=[key.device] if key.is_cuda else []), _KeyedDropout(key):
        try:
            seed = int(random.uniform(random.fold_in(key, "torch"), (1,))[0] * 2**23)
        except RuntimeError:
            pass  # The key is batched, and `vmap` itself refuses any draw from torch's generator.
        else:
            torch.default_generator.manual_seed(seed)
            if key.is_cuda:
                torch.cuda.default_generators[key.device.index].manual_seed(seed)
        yield
