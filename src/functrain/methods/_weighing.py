"""The measurements behind a choice of types, which several choices for one model share."""

from collections.abc import Hashable, Sequence

from functrain import parallel
from functrain.losses import Batch
from functrain.methods._sensitivity import relative_error, sensitivities
from functrain.models import Bundle
from functrain.models._bundle import model_of


class Weighing:
    """This remembers what was measured on one model and one list of windows.

    Formats may pad the model in different ways, so each result is remembered with the shapes that it was measured in.
    """

    def __init__(self, progress: bool) -> None:
        self._progress = progress
        self._sensitivities: dict[Hashable, dict[str, float]] = {}
        self._errors: dict[Hashable, float] = {}

    def sensitivities(self, bundle: Bundle, windows: Sequence[Batch]) -> dict[str, float]:
        model = model_of(bundle)
        key = (model.identity, *(leaf.shape for leaf in bundle.params.values()))
        if key not in self._sensitivities:
            self._sensitivities[key] = sensitivities(model, bundle.params, windows, self._progress)
        return self._sensitivities[key]

    def relative_error(self, bundle: Bundle, name: str, type: str) -> float:
        weight = bundle.params[f"{name}.weight"]
        key = (name, weight.shape, type)
        if key not in self._errors:
            self._errors[key] = relative_error(parallel.whole(weight), type)
        return self._errors[key]
