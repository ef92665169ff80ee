"""A model with all that belongs to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from functrain import tree
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.io._tokenizer import Tokenizer
from functrain.masks import Masks
from functrain.models import Decoder, ModuleLM
from functrain.train import TrainState
from functrain.tree import Params

STORED_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, repr=False)
class Bundle:
    """What `load` returns and `save` takes. Change a field with `dataclasses.replace`."""

    model: Decoder | ModuleLM
    params: Params
    config: Mapping[str, Any]
    """The source's `config.json`."""
    tokenizer: Tokenizer | None = None
    masks: Masks = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    buffers: Params = field(default_factory=dict)
    stored_dtype: str = "float32"
    """The type of the source's weights, and so of an export by default."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The source's other files, such as its licence and generation config, which an export carries along."""

    @property
    def decoder(self) -> Decoder:
        """The model, for work that needs named axes or a cache."""
        if not isinstance(self.model, Decoder):
            raise InputError(f"functrain's decoder does not implement {self.config['model_type']}, and this needs it.")
        return self.model

    @property
    def axes(self) -> Axes | None:
        return self.model.axes

    def at(self, state: TrainState) -> "Bundle":
        """The same model with the weights, masks and buffers of a state."""
        return replace(self, params=state.params, masks=state.masks, buffers=state.buffers)

    def to(self, device: torch.device | str) -> "Bundle":
        params, masks, buffers = tree.map(lambda leaf: leaf.to(device), (self.params, self.masks, self.buffers))
        return replace(self, params=params, masks=masks, buffers=buffers)

    def __repr__(self) -> str:
        return f"Bundle({self.config.get('model_type')}, {len(self.params)} leaves)"
