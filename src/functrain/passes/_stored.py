"""Finished blocks on disk, so that a stopped run goes on after them."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from functrain import parallel, tree
from functrain._files import replacing_file
from functrain._runtime.paged import is_paged, paged_file
from functrain.errors import InputError
from functrain.io._described import stacks_from_json, stacks_to_json
from functrain.io._tensors import write_tensors
from functrain.losses import Batch
from functrain.losses._objectives import before_padding
from functrain.models import Bundle
from functrain.models._bundle import model_of
from functrain.models._overlay import Stack
from functrain.passes._site import Pass
from functrain.tree import Params

log = logging.getLogger("functrain")


class Changed(NamedTuple):
    """This is the result of the passes on one block."""

    params: Params
    masks: Params
    overlays: dict[str, Stack]
    notes: Params


class StoredBlocks:
    """Each block has a file. Its header has a checksum, and says which passes, weights and windows made it."""

    def __init__(
        self, folder: str | Path, weights: str, windows: Sequence[Batch], method: Sequence[Pass], sequential: bool
    ) -> None:
        tokens = torch.cat([_without_padding(batch) for batch in windows] or [torch.empty(0)])
        self._folder = Path(folder)
        self._identity = {
            "passes": repr([each.name for each in method] + [sequential]),
            "weights": weights,
            "windows": tree.checksum(tokens),
        }

    def read(self, index: int, like: Tensor) -> Changed | None:
        """Return the block on the device of `like`, and paged if that is. Return None if it has to be made."""
        file = self._file(index)
        if not parallel.once(Path.is_file)(file):
            return None
        try:
            header, changed = _read(file, like)
            is_whole = header["checksum"] == _checksum(changed)
        except (SafetensorError, KeyError, TypeError, ValueError):
            is_whole = False
        if not all(parallel.from_each(is_whole)):
            log.info(f"{file} fails its checksum or has none, so that block is made again.")
            return None
        for what, expected in self._identity.items():
            if header.get(what) != expected:
                raise InputError(f"{self._folder} holds the blocks of a run with other {what}. Delete it.")
        return changed

    @parallel.once
    def write(self, index: int, changed: Changed) -> None:
        trees = {"params": changed.params, "masks": changed.masks, "notes": changed.notes}
        header = self._identity | {
            "names": json.dumps({part: list(leaves) for part, leaves in trees.items()}),
            "overlays": json.dumps(stacks_to_json(changed.overlays)),
            "checksum": _checksum(changed),
        }
        tensors = {f"{part}/{name}": leaf.clone() for part, leaves in trees.items() for name, leaf in leaves.items()}
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing_file(self._file(index)) as scratch:
            write_tensors(scratch, tensors, header)

    def _file(self, index: int) -> Path:
        return self._folder / f"block-{index:04d}.safetensors"


def identity_of(bundle: Bundle) -> str:
    """Return a text that stands for the model's settings, and for every bit of its weights and masks."""
    return f"{model_of(bundle).identity} {tree.checksum((bundle.params, dict(bundle.masks)))}"


def _without_padding(batch: Batch) -> Tensor:
    return batch["inputs"][before_padding(batch)] if "weights" in batch else batch["inputs"].flatten()


def _checksum(changed: Changed) -> str:
    return tree.checksum((changed.params, changed.masks, changed.notes))


def _read(file: Path, like: Tensor) -> tuple[dict[str, str], Changed]:
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
        paged = paged_file(file, like.device) if is_paged(like) else {}

        def leaf(part: str, name: str) -> Tensor:
            if paged and part != "notes":
                return paged[f"{part}/{name}"]
            # A tensor that is mapped from the file may be aligned another way, which changes a matmul's last bits.
            copy: Tensor = opened.get_tensor(f"{part}/{name}").to(like.device, copy=True)
            return copy

        names = json.loads(header["names"])
        trees = {part: {name: leaf(part, name) for name in names[part]} for part in ("params", "masks", "notes")}
    return header, Changed(overlays=stacks_from_json(json.loads(header["overlays"])), **trees)
