"""The method behind `quantize`: refit each matrix to the original model's outputs, and round it with GPTQ."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from functrain import passes
from functrain.io._gguf.shape import warn_of_lost_zeros
from functrain.losses import Batch
from functrain.methods._choose_types import Target, choose_each, choose_types
from functrain.methods._gguf_types import gguf_schemes, shaped_for
from functrain.methods._server_types import padded_for_servers
from functrain.methods._types import ChosenTypes
from functrain.models import Bundle
from functrain.passes._driver import OnBlock
from functrain.passes._quantize import usual_group_size
from functrain.quant import Grid, Quantizer
from functrain.quant._folding import without_overlays
from functrain.quant._format import with_overlays
from functrain.quant._table import quantizers_named


def quantize(
    bundle: Bundle,
    windows: Sequence[Batch],
    format: str | Grid | Sequence[Grid] | ChosenTypes | None = None,
    *,
    max_size: int | None = None,
    keep_precision: Mapping[str, str] | None = None,
    ridge: float | None = None,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> Bundle:
    """Return the model in `format`, calibrated on `windows`. Weights that a mask holds at zero stay zero.

    `methods.choose_types` explains `format`, `max_size` and `keep_precision`. You can also pass its result as `format`,
    in place of all three. `passes.refit` explains `ridge`, and `passes.run` explains `on_block` and the arguments after
    it. Save a GGUF format under a name that ends in `.gguf`.
    """
    if isinstance(format, ChosenTypes):
        chosen = format
    else:
        chosen = choose_types(
            bundle, format, max_size=max_size, keep_precision=keep_precision, windows=windows, progress=progress
        )
    bundle, steps, _ = _variant(bundle, chosen, ridge)
    return passes.run(bundle, windows, steps, on_block=on_block, folder=folder, donate=donate, progress=progress)


def quantize_each(
    bundle: Bundle,
    windows: Sequence[Batch],
    targets: Sequence[str | int] | Mapping[str, Target],
    *,
    keep_precision: Mapping[str, str] | None = None,
    ridge: float | None = None,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> passes.Results:
    """Return the model that `quantize` gives for each of the `targets`, bit for bit, calibrated on `windows`.

    The targets share all work that does not depend on the format. One that is known to be impossible is refused before
    any work. If one fails later, the others are still made, and reading its result raises its error.

    `methods.choose_each` explains `targets` and `keep_precision`, `passes.refit` explains `ridge`, and
    `passes.run_each` explains `on_block`, `folder`, `donate` and `progress`.

    >>> base, windows = ft.load("mini-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> for name, small in quantize_each(base, windows, ["q4_0", "q8_0"]).items():
    ...     ft.save(f"mini-{name}.gguf", small)
    """
    choices = choose_each(bundle, targets, keep_precision=keep_precision, windows=windows, progress=progress)
    variants = {name: _variant(bundle, chosen, ridge) for name, chosen in choices.items()}
    return passes.run_each(variants, windows, on_block=on_block, folder=folder, donate=donate, progress=progress)


def _variant(bundle: Bundle, chosen: ChosenTypes, ridge: float | None) -> passes.Variant:
    bundle = without_overlays(prepared(bundle, chosen))
    schemes = _schemes(bundle, chosen)
    steps = [_refit_only(chosen.types, ridge), passes.quantize(schemes)]
    # A table is rounded against the original model alone, so its result depends only on its own type.
    return passes.Variant(bundle, steps, {name: repr(schemes[name]) for name in bundle.model.tables if name in schemes})


def prepared(bundle: Bundle, chosen: ChosenTypes) -> Bundle:
    """Return the model as `quantize` starts from it, padded to the shapes of its file.

    It has the quantizers of the `chosen` types, which are off until `quantize` gives them scales.
    """
    if chosen.is_gguf:
        warn_of_lost_zeros(bundle)
        bundle = shaped_for(without_overlays(bundle), chosen.types)
    else:
        bundle = padded_for_servers(without_overlays(bundle), chosen.grids or chosen.types.values())
    group_size = usual_group_size(bundle.model, bundle.params)
    stacks = {
        name: quantizers_named(scheme, group_size) if isinstance(scheme, str) else (scheme,)
        for name, scheme in _schemes(bundle, chosen).items()
    }
    return replace(bundle, model=with_overlays(bundle.model, stacks), stored_dtype=chosen.dtype)


def _schemes(bundle: Bundle, chosen: ChosenTypes) -> Mapping[str, str | Quantizer]:
    return gguf_schemes(bundle, chosen.types) if chosen.is_gguf else chosen.schemes


def _refit_only(matrices: Collection[str], ridge: float | None) -> passes.Pass:
    """Return a refit of the `matrices` that will be rounded. The others keep their weights, as the user asked."""
    refit = passes.refit(ridge=ridge)

    def apply(site: passes.Site) -> passes.Site:
        kept = {f"{name}.weight": site.params[f"{name}.weight"] for name in site.matrices if name not in matrices}
        if len(kept) == len(site.matrices):
            return site
        return refit.apply(site).with_leaves(kept)

    return refit._replace(apply=apply)
