"""One-shot sparsity and quantization of the matrices inside the blocks, as a list of passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from functrain import passes, quant
from functrain.errors import require_among
from functrain.losses import Batch
from functrain.masks import weights
from functrain.models import Bundle, Decoder
from functrain.passes._quantize import usual_group_size
from functrain.passes._solver import RIDGE, output_energy
from functrain.passes._sparsify import Method
from functrain.quant import Format
from functrain.sparse import Pattern
from functrain.tree import Params


class Compressed(NamedTuple):
    """What `compress` returns."""

    model: Decoder
    """With the format as its `linear`, if there is one."""
    params: Params
    masks: Params
    errors: dict[str, float]
    """Where H was needed: each matrix's squared output error on its calibration inputs, over its squared output."""

    def __repr__(self) -> str:
        return f"Compressed({len(self.params)} leaves, {len(self.masks)} masks, {len(self.errors)} errors)"


def compress(
    model: Decoder,
    params: Params,
    batches: Sequence[Batch],
    *,
    method: Method | Literal["dense"] = "refit",
    pattern: Pattern | str | float = "2:4",
    format: Format | str | None = None,
    rounding: Literal["nearest", "gptq"] = "nearest",
    smooth_alpha: float = 1.0,
    ridge: float | None = RIDGE,
    masks: Params | None = None,
    donate: bool = False,
    on_block: Callable[[], object] = lambda: None,
    folder: str | Path | None = None,
    progress: bool = False,
) -> Compressed:
    """Sparsify and quantize every matrix inside the blocks, calibrated on `batches`. Weights that are zero stay zero.

    A quantized model starts from its rounded weights, and keeps its format unless given another. `passes.sparsify`,
    `passes.quantize` and `passes.run` explain `method`, `pattern`, `ridge`, `rounding`, `smooth_alpha` and the rest.
    `on_block()` is called after each block. The `method` `dense` only quantizes. `format` is a `Format` or a name from
    `quant.FORMATS`, and `masks` are the weight-level masks that the model has already.

    >>> base, windows = ft.load("tiny-llama"), [ft.losses.token_batch(torch.arange(66).view(2, 33))]
    >>> small = compress(base.model, base.params, windows, pattern="1:4", format="INT4_AWQ_CFG")
    >>> small.masks["blocks.0.up.weight"].float().mean()
    tensor(0.2500)
    """
    require_among("method", method, (*get_args(Method), "dense"))
    format, (model, params) = format or quant.format_of(model), quant.unquantized(model, params)
    format = Format(format, usual_group_size(model, params)) if isinstance(format, str) else format
    steps = [passes.sparsify(pattern, method, ridge=ridge)] if method != "dense" else []
    steps += [passes.quantize(format, rounding=rounding, smooth_alpha=smooth_alpha)] if format else []
    steps += [passes.Pass(_note_errors, ())] * any("gram" in step.needs for step in steps)
    bundle, how = Bundle(model, params, {}, masks=masks or {}), {"donate": donate, "progress": progress}
    for now in passes.by_block(bundle, batches, steps, sequential=method == "refit", folder=folder, **how):  # noqa: B007
        on_block()
    errors = {name: float(error) for name, error in now.notes.items()}
    return Compressed(
        replace(model, linear=format or model.linear), now.bundle.params, weights(now.bundle.masks), errors
    )


def _note_errors(site: passes.Site) -> passes.Site:
    gram = site.statistics.gram
    assert gram is not None
    wrong, whole = (output_energy(x, gram).split(site.heights) for x in (site.weight - site.aim, site.aim))
    return site.with_notes(
        {n: (a.sum() / b.sum()).nan_to_num() for n, a, b in zip(site.matrices, wrong, whole, strict=True)}
    )
