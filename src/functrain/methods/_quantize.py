"""The method: refit each matrix to the source's outputs, and round it with GPTQ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from functrain import passes
from functrain.io._gguf.shape import shaped, warn_of_lost_zeros
from functrain.losses import Batch
from functrain.methods._types import Plan, padded_for_servers, plain, plan
from functrain.models import Bundle
from functrain.passes._quantize import usual_group_size
from functrain.quant._format import stack_named, with_overlays


def prepared(bundle: Bundle, chosen: Plan) -> Bundle:
    """The model as `quantize` starts from it: in the shapes of its file, with the `chosen` plan's quantizers off."""
    if chosen.is_gguf:
        warn_of_lost_zeros(bundle)
        bundle = shaped(plain(bundle))
    else:
        bundle = padded_for_servers(plain(bundle), chosen.types.values())
    group = usual_group_size(bundle.decoder, bundle.params)
    model = with_overlays(bundle.decoder, {name: stack_named(type, group) for name, type in chosen.types.items()})
    return replace(bundle, model=model, stored_dtype=chosen.dtype)


def quantize(
    bundle: Bundle,
    windows: Sequence[Batch],
    format: str | Plan | None = None,
    *,
    max_size: int | None = None,
    keep_precision: Mapping[str, str] | None = None,
    ridge: float | None = None,
    on_block: Callable[[], object] = lambda: None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> Bundle:
    """The model in `format`, calibrated on the batches `windows`. Weights that a mask holds at zero stay zero.

    `methods.plan` explains `format`, `max_size` and `keep_precision`; its result can stand for all three.
    `passes.refit` explains `ridge`, and `passes.run` the rest. Save a GGUF format under a name that ends in `.gguf`.
    `on_block()` is called after each block.
    """
    if not isinstance(format, Plan):
        format = plan(
            bundle, format, max_size=max_size, keep_precision=keep_precision, windows=windows, progress=progress
        )
    bundle, refit, types = plain(prepared(bundle, format)), passes.refit(ridge=ridge), format.types

    def refit_what_is_rounded(site: passes.Site) -> passes.Site:
        if not (rounded := [name for name in site.matrices if name in types]):
            return site
        alone = {f"{name}.weight": site.params[f"{name}.weight"] for name in site.matrices if name not in rounded}
        return refit.apply(site).with_leaves(alone)

    steps = [refit._replace(apply=refit_what_is_rounded), passes.quantize(types)]
    for now in passes.by_block(bundle, windows, steps, folder=folder, donate=donate, progress=progress):  # noqa: B007
        on_block()
    return now.bundle
