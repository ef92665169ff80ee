"""A stock model that has been cut, as the Hugging Face model that gives the same logits."""

from functrain import axes
from functrain.masks import Masks
from functrain.models._decoder.export import HFModel, sliced
from functrain.models._wrapped.model import ModuleLM
from functrain.models._wrapped.rebuilt import with_widths
from functrain.models._wrapped.settings import for_widths
from functrain.tree import Params


def to_hf(model: ModuleLM, params: Params, alive: Masks, multiple: int = 1) -> HFModel:
    """Slice out the dead units, and pad the MLPs to the narrowest widths that a config can say.

    Those widths are a `multiple`, where the config can change them.
    """
    params, live = sliced(model, {name: params[name] for name in model.slots}, alive)
    model = model.fitted_to(params)
    size_of = axes.sizes(model.axes, params)
    _, stored = for_widths(model, size_of, multiple)
    true_widths = {axis: size_of[axis] for axis, width in stored.items() if size_of[axis] != width}
    padded = axes.pad(model.axes, params, stored) if true_widths else params
    return HFModel(with_widths(model, size_of, multiple), padded, true_widths, live)  # type: ignore[arg-type]
