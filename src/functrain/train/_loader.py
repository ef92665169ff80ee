"""This module turns a `DataLoader` into a source of batches that can be resumed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from functrain import random
from functrain.errors import InputError
from functrain.tree import Tree


class LoaderSource:
    """A `LoaderSource` runs through a loader, epoch after epoch.

    The cursor is the epoch and the number of batches read in it. To resume, the source replays the epoch up to that
    batch. The replay is exact if all of the loader's randomness comes from torch, or if its workers are seeded by torch
    and are not persistent.
    """

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._loader = loader
        self._key = random.key(seed)
        self._batches: Iterator[Tree] = iter(())
        self._epoch = -1
        self._batches_read = 0

    def __call__(self, cursor: dict[str, int] | None) -> tuple[Tree, dict[str, int]]:
        cursor = cursor or {"epoch": 0, "batch": 0}
        self._seek(cursor["epoch"], cursor["batch"])
        batch = self._next_batch()
        if batch is None:
            self._begin_epoch(self._epoch + 1)
            batch = self._next_batch()
        if batch is None:
            raise InputError("The DataLoader gives no batch. If it can be read only once, take fewer steps.")
        return batch, {"epoch": self._epoch, "batch": self._batches_read}

    def _seek(self, epoch: int, batches_read: int) -> None:
        if epoch == self._epoch and batches_read == self._batches_read:
            return
        self._begin_epoch(epoch)
        for _ in range(batches_read):
            self._next_batch()

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._batches_read = 0
        for part in (self._loader.sampler, self._loader.batch_sampler, self._loader.dataset):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
        with self._seeded():
            self._batches = iter(self._loader)

    def _next_batch(self) -> Tree:
        """Return the next batch, or None at the end of the epoch."""
        self._batches_read += 1
        with self._seeded():
            return next(self._batches, None)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seed torch's generators from the place in the data, and put their states back afterwards."""
        sampler_generator = getattr(self._loader.sampler, "generator", None)
        generators = (torch.default_generator, self._loader.generator, sampler_generator)
        saved_states = {generator: generator.get_state() for generator in generators if generator is not None}

        key = random.fold_in(random.fold_in(self._key, self._epoch), self._batches_read)
        for generator in saved_states:
            # The seed that a user gave the loader's generator still counts. The global generator's seed does not.
            salt = -1 if generator is torch.default_generator else generator.initial_seed() % 2**32
            generator.manual_seed(int(random.fold_in(key, salt)[0]))
        try:
            yield
        finally:
            for generator, state in saved_states.items():
                generator.set_state(state)
