"""Adapters are overlays that add a small trainable update to a frozen matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from functrain import random
from functrain.models._overlay import Overlay
from functrain.random import Key
from functrain.tree import Params


@dataclass(frozen=True)
class LoRA(Overlay):
    """LoRA computes W + (alpha / rank) B A (Hu et al., 2021). B starts at zero, and A as PEFT draws it."""

    rank: int
    alpha: float
    keeps_zeros: ClassVar[bool] = False

    @property
    def axes(self) -> Mapping[str, str]:
        return {"lora_a": "rank in", "lora_b": "out rank"}

    def init(self, weight: Tensor, key: Key) -> Params:
        outputs, inputs = weight.shape
        dtype = torch.promote_types(weight.dtype, torch.float32)
        a = (2 * random.uniform(key, (self.rank, inputs)) - 1) / inputs**0.5
        return {"lora_a": a.to(dtype), "lora_b": weight.new_zeros(outputs, self.rank, dtype=dtype)}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        return torch.addmm(weight.to(own["lora_a"].dtype), own["lora_b"], own["lora_a"], alpha=self.alpha / self.rank)

    def added(self, x: Tensor, own: Params) -> Tensor:
        return (x @ own["lora_a"].to(x.dtype).T * (self.alpha / self.rank)) @ own["lora_b"].to(x.dtype).T


@dataclass(frozen=True)
class MaskedLoRA(LoRA):
    """This is LoRA for a sparse matrix, whose zeros the update leaves alone."""

    keeps_zeros: ClassVar[bool] = True


@dataclass(frozen=True)
class TokenRows(Overlay):
    """This changes the rows of some tokens, in the embedding or the head."""

    tokens: tuple[int, ...]
    keeps_zeros: ClassVar[bool] = False  # a row that was never trained may be all zeros

    @property
    def axes(self) -> Mapping[str, str]:
        return {"rows": "tokens in"}

    def init(self, weight: Tensor, key: Key) -> Params:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return {"rows": weight.new_zeros(len(self.tokens), weight.shape[1], dtype=dtype)}

    def weight(self, weight: Tensor, own: Params) -> Tensor:
        places = torch.tensor(self.tokens, device=weight.device)
        return weight.to(own["rows"].dtype).index_add(0, places, own["rows"])
