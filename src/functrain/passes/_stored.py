"""Finished blocks on disk, so that a stopped run goes on after them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from functrain import parallel, tree
from functrain.errors import InputError
from functrain.io import Bundle
from functrain.io.internal import replacing_file, stacks_from_json, stacks_to_json, write_tensors
from functrain.losses import Batch
from functrain.losses.internal import before_padding
from functrain.models.internal import Stack
from functrain.parallel.internal import is_paged, paged_file
from functrain.passes._site import Pass
from functrain.tree import Params


class Changed(NamedTuple):
    """What the passes made of one block."""

    params: Params
    masks: Params
    overlays: dict[str, Stack]
    notes: Params


class StoredBlocks:
    def __init__(
        self, folder: str | Path, bundle: Bundle, windows: Sequence[Batch], method: Sequence[Pass], sequential: bool
    ) -> None:
        self._folder, tokens = Path(folder), [x for b in windows for x in b["inputs"][before_padding(b)].tolist()]
        self._identity = {
            "passes": repr([each.name for each in method] + [sequential]),
            "weights": f"{bundle.decoder.config} {tree.fingerprint((bundle.params, dict(bundle.masks)))}",
            "windows": tree.fingerprint(list(torch.tensor(tokens).split(4096))),
        }

    def read(self, index: int, like: Tensor) -> Changed | None:
        """On the device of `like`, and paged if that is."""
        if not parallel.once(Path.is_file)(file := self._file(index)):
            return None
        try:
            with safe_open(file, "pt") as opened:
                header = opened.metadata()
                if other := [what for what, own in self._identity.items() if header[what] != own]:
                    raise InputError(f"{self._folder} holds the blocks of a run with other {other[0]}. Delete it.")
                paged = paged_file(file, like.device) if is_paged(like) else {}
                # Copies, since a tensor mapped from the file may be aligned another way, which changes last bits.
                trees = {
                    part: {
                        name: paged[f"{part}/{name}"]
                        if paged and part != "notes"
                        else opened.get_tensor(f"{part}/{name}").to(like.device, copy=True)
                        for name in names
                    }
                    for part, names in json.loads(header["names"]).items()
                }
        except (SafetensorError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged. Delete it, and that block is done again.") from error
        return Changed(overlays=stacks_from_json(json.loads(header["overlays"])), **trees)

    @parallel.once
    def write(self, index: int, changed: Changed) -> None:
        trees = {"params": changed.params, "masks": changed.masks, "notes": changed.notes}
        header = {
            "names": {part: list(own) for part, own in trees.items()},
            "overlays": stacks_to_json(changed.overlays),
        }
        tensors = {f"{part}/{name}": leaf.clone() for part, own in trees.items() for name, leaf in own.items()}
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing_file(self._file(index)) as scratch:
            write_tensors(scratch, tensors, self._identity | {name: json.dumps(x) for name, x in header.items()})

    def _file(self, index: int) -> Path:
        return self._folder / f"block-{index:04d}.safetensors"
