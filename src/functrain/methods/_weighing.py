"""The measurements behind a choice of types, which several choices for one model share."""

from collections.abc import Hashable, Sequence

import torch

from functrain import parallel
from functrain.losses import Batch
from functrain.methods._sensitivity import relative_error, sensitivities
from functrain.models import Bundle
from functrain.models._bundle import model_of
from functrain.quant import Grid
from functrain.quant._block_types import TYPES

_TOKENS_FOR_SENSITIVITIES = 4096


class Weighing:
    """This remembers what was measured on one model and one list of windows.

    Formats may pad the model in different ways, so each result is remembered with the shapes that it was measured in.
    """

    def __init__(self, progress: bool) -> None:
        self._progress = progress
        self._sensitivities: dict[Hashable, dict[str, float]] = {}
        self._errors: dict[Hashable, float] = {}

    def costs(
        self,
        bundle: Bundle,
        groups: Sequence[tuple[str, ...]],
        candidates: Sequence[Sequence[str | Grid]],
        windows: Sequence[Batch],
    ) -> list[list[float]]:
        """Return the KL that each of its `candidates` adds to each of the `groups` of matrices that share a type.

        A candidate is a GGUF type or a grid. Without windows, every weight is taken to matter alike.
        """
        sensitivity_of = {}
        if windows:
            batches = max(parallel.size(), _TOKENS_FOR_SENSITIVITIES // windows[0]["inputs"].numel())
            sensitivity_of = self.sensitivities(bundle, windows[:batches])

        def cost(name: str, type: str | Grid) -> float:
            if windows:
                return sensitivity_of[name] * self.relative_error(bundle, name, type)
            bits = TYPES[type].bits if isinstance(type, str) else type.bits_per_weight
            return float(bundle.params[f"{name}.weight"].numel() / 4**bits)  # each bit quarters the squared error

        costs = []
        for names, types in zip(groups, candidates, strict=True):
            if len(types) == 1:
                costs.append(torch.zeros(1))
            else:
                costs.append(torch.tensor([sum(cost(name, type) for name in names) for type in types]))
        return [group_costs.tolist() for group_costs in parallel.from_first(costs)]

    def sensitivities(self, bundle: Bundle, windows: Sequence[Batch]) -> dict[str, float]:
        model = model_of(bundle)
        key = (model.identity, *(leaf.shape for leaf in bundle.params.values()))
        if key not in self._sensitivities:
            self._sensitivities[key] = sensitivities(model, bundle.params, windows, self._progress)
        return self._sensitivities[key]

    def relative_error(self, bundle: Bundle, name: str, type: str | Grid) -> float:
        weight = bundle.params[f"{name}.weight"]
        key = (name, weight.shape, type)
        if key not in self._errors:
            self._errors[key] = relative_error(parallel.whole(weight), type)
        return self._errors[key]
