"""One-shot sparsity and quantization of the matrices inside the blocks, after NVIDIA's Model Optimizer."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from functrain import axes, masks, passes, quant
from functrain.errors import require_among
from functrain.losses import Batch
from functrain.models import Bundle
from functrain.models._bundle import model_of
from functrain.passes._driver import OnBlock
from functrain.passes._quantize import usual_group_size
from functrain.passes._solver import RIDGE, output_energy
from functrain.passes._sparsify import Method
from functrain.quant import Format
from functrain.quant._folding import without_overlays
from functrain.sparse import Pattern


def compress(
    bundle: Bundle,
    windows: Sequence[Batch],
    *,
    method: Method | Literal["dense"] = "refit",
    pattern: Pattern | str | float = "2:4",
    format: Format | str | None = None,
    rounding: Literal["nearest", "gptq"] = "nearest",
    smooth_alpha: float = 1.0,
    ridge: float | None = RIDGE,
    on_block: OnBlock | None = None,
    folder: str | Path | None = None,
    donate: bool = False,
    progress: bool = False,
) -> Bundle:
    """Return the model with every matrix inside the blocks sparsified and quantized, calibrated on `windows`.

    `passes.sparsify` explains `method`, `pattern` and `ridge`, and the `method` `dense` only quantizes. Weights that
    are zero stay zero.

    `format` is one of Model Optimizer's presets, by its name or as a `Format`. `passes.quantize` explains `rounding`
    and `smooth_alpha`. A quantized model starts from its rounded weights, and keeps its format unless given another.

    `passes.run` explains `on_block` and the arguments after it. If the method uses the Gram matrix of the inputs, the
    notes have the error of each matrix under its name. The error is the squared output error on the windows, divided by
    the squared output.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> errors = {}
    >>> small = compress(base, windows, pattern="1:4", on_block=lambda count, notes: errors.update(notes))
    >>> small.masks["blocks.0.up.weight"].float().mean(), bool(errors["blocks.0.up"] < 1)
    (tensor(0.2500), True)
    """
    require_among("method", method, (*get_args(Method), "dense"))
    format = format or quant.format_of(bundle.model)
    bundle = without_overlays(bundle)
    if isinstance(format, str):
        format = Format(format, _group_size(bundle))

    steps = []
    if method != "dense":
        steps.append(passes.sparsify(pattern, method, ridge=ridge))
    if format:
        steps.append(passes.quantize(format, rounding=rounding, smooth_alpha=smooth_alpha))
    if any("gram" in step.needs for step in steps):
        steps.append(passes.Pass(_note_errors, ()))
    bundle = passes.run(
        bundle,
        windows,
        steps,
        sequential=method == "refit",
        on_block=on_block,
        folder=folder,
        donate=donate,
        progress=progress,
    )
    return replace(bundle, model=model_of(bundle).with_linear(format)) if format else bundle


def _group_size(bundle: Bundle) -> int:
    """Return the size of int4's groups for the widths that remain once the driver has sliced out the dead units."""
    live_widths = {axis: len(places) for axis, places in masks.live_indices(bundle.masks).items()}
    model = model_of(bundle)
    return usual_group_size(model, bundle.params | axes.resized(model.axes, bundle.params, live_widths))


def _note_errors(site: passes.Site) -> passes.Site:
    # Do not rename this function. Resuming compares its name with the one in the blocks that a stopped run saved.
    gram = site.statistics.gram
    assert gram is not None
    error_energies = output_energy(site.weight - site.aim, gram).split(site.heights)
    output_energies = output_energy(site.aim, gram).split(site.heights)
    errors = {}
    for name, error, output in zip(site.matrices, error_energies, output_energies, strict=True):
        errors[name] = (error.sum() / output.sum()).nan_to_num()
    return site.with_notes(errors)
