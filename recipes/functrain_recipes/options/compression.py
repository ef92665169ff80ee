"""The options of sparsity and quantization, which `compress` and `finetune` share."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import functrain as ft
from functrain_recipes.command_line.values import Count, Range
from functrain_recipes.options.model import RestoreOptions
from functrain_recipes.options.refit import RefitOptions
from functrain_recipes.options.run import RunOptions

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class CompressOptions(RefitOptions, RestoreOptions, RunOptions):
    sparse_fmt: Literal["refit", "sparsegpt", "wanda", "sparse_magnitude", "dense"] | None = None
    """How to sparsify; dense turns sparsifying off. The default is refit if --pattern is given, or if compress is
    run without --quant-cfg. A sparse model that is given --quant-cfg alone keeps its pattern."""
    pattern: str | None = None
    """N:M keeps N of each M inputs of a row, and a share such as 0.7 removes that much anywhere. By default 2:4."""
    quant_cfg: str | None = None
    """INT8_DEFAULT_CFG, INT8_SMOOTHQUANT_CFG, FP8_DEFAULT_CFG, INT4_AWQ_CFG or W4A8_AWQ_BETA_CFG."""
    rounding: Literal["nearest", "gptq"] = "nearest"
    """How weights are rounded. gptq adjusts the weights that are not yet rounded, to make up for each rounding
    error."""
    group_size: Count | None = None
    """Inputs that share an int4 scale. By default the largest of 128, 64 and 32 that divides the model's widths."""
    smooth_alpha: Annotated[float, Range(0, 1, closed=True)] = 1.0
    """SmoothQuant's exponent: 1 is Model Optimizer's, and 0.5 the paper's."""
    calib_size: Count | None = None
    """Evenly spaced windows or records to calibrate on. By default up to 512, or 65,536 tokens of text."""


MOST_ROWS = 512
"""Calibration reads so many rows at most, by default."""

ALIASES = {
    "--sparsity-fmt": "--sparse-fmt",
    "--model-name-or-path": "--model",
    "--output-dir": "--out",
    "--model-max-length": "--length",
}

Options = TypeVar("Options", bound=CompressOptions)


def check(options: CompressOptions) -> None:
    """Raise for the mistakes that show without the model."""
    if options.pattern is not None:
        ft.sparse.Pattern.parse(options.pattern)
        if options.sparse_fmt == "dense":
            raise ft.InputError("--pattern asks for sparsity, and --sparse-fmt dense for none. Give one of them.")
    if options.quant_cfg is not None:
        ft.quant.Format(options.quant_cfg)


def resolve(given: Options, base: ft.Bundle, usual_method: str) -> Options:
    """Work out the sparsity method, the pattern, the format and the group size that were not given.

    A run does only what was named, so --quant-cfg alone does not sparsify. A quantized model that is sparsified keeps
    its format, unless it is given another.
    """
    method: str = "dense" if given.quant_cfg else usual_method
    if given.sparse_fmt or given.pattern:
        method = given.sparse_fmt or "refit"
    kept = ft.quant.format_of(base.model) if method != "dense" and not given.quant_cfg else None
    name = kept.name if kept else given.quant_cfg
    grouped = name and ft.quant.Format(name).weights[0].per == "group"
    usual_group = kept.group_size if kept else ft.methods.usual_group_size(base.model, base.params)
    # A resumed run keeps its group size, since its saved scales were computed for that size.
    usual_group = ft.run.first_options(given.out).get("group_size") or usual_group
    if not name and given.rounding == "gptq":
        raise ft.InputError("--rounding gptq has nothing to round to. Name a format with --quant-cfg.")
    if method != "dense" and not name and ft.quant.step_names(base.params):
        raise ft.InputError(
            "Sparsifying would undo this model's quantization, and make it larger. Sparsify its original and run "
            "functrain quantize on the result, or name a new format with --quant-cfg."
        )
    if given.group_size and not grouped:
        raise ft.InputError("--group-size is for an int4 format. Name one with --quant-cfg, or leave it out.")
    resolved: dict[str, Any] = {
        "sparse_fmt": method,
        "pattern": None if method == "dense" else given.pattern or "2:4",
        "quant_cfg": name,
        "group_size": (given.group_size or usual_group) if grouped else None,
    }
    options = replace(given, **resolved)
    if asked_for(options):
        base.model.require_calibration()
    ft.io.check_save(with_format(options, base), allow_dequantized=given.allow_dequantized)
    return options


def described(options: CompressOptions) -> dict[str, str]:
    """Return the columns of a plan."""
    sparsity = f"{ft.sparse.Pattern.parse(options.pattern)} by {options.sparse_fmt}" if options.pattern else "-"
    return {"sparsity": sparsity, "format": options.quant_cfg or "-"}


def asked_for(options: CompressOptions) -> bool:
    return bool(options.pattern or options.quant_cfg)


def with_format(options: CompressOptions, base: ft.Bundle) -> ft.Bundle:
    """Give the model the new format as its `linear`. The quantizers stay off until compression adds their scales."""
    if not asked_for(options):
        return base
    model, params = ft.quant.unquantized(base.model, base.params)
    if not options.quant_cfg:
        return replace(base, model=model, params=params)
    format = ft.quant.Format(options.quant_cfg, options.group_size or 128)
    return replace(base, model=model.with_linear(format), params=params)


def stopping_at(stop_at: int | None, model: ft.models.Model) -> Callable[[int, ft.tree.Params], None]:
    """Return an `on_block` callback that stops the run after `stop_at` blocks, unless the `model` is done by then."""

    def on_block(count: int, notes: ft.tree.Params) -> None:
        if stop_at and stop_at <= count < len(model.blocks):
            raise ft.run.Stopped

    return on_block


def compressed(
    options: CompressOptions,
    base: ft.Bundle,
    windows: list[ft.losses.Batch],
    folder: Path,
    errors: dict[str, float],
    stop_at: int | None = None,
) -> ft.Bundle:
    """Apply the passes, whose finished blocks go to `folder`. Each matrix's error is added to `errors`."""
    plan = ", ".join(part for part in described(options).values() if part != "-")
    log.info(f"Compressing to {plan}, calibrated on {sum(len(batch['inputs']) for batch in windows):,} rows.")
    stop_if_asked = stopping_at(stop_at, base.model)

    def on_block(count: int, notes: ft.tree.Params) -> None:
        errors.update({f"error/{name}": float(error) for name, error in notes.items()})
        stop_if_asked(count, notes)

    return ft.compress(
        replace(base, masks=ft.masks.weights(base.masks)),  # without the masks of units, no shape changes
        windows,
        method=options.sparse_fmt or "dense",
        pattern=options.pattern or "2:4",
        rounding=options.rounding,
        smooth_alpha=options.smooth_alpha,
        ridge=options.ridge,
        donate=True,
        on_block=on_block,
        folder=folder,
        progress=True,
    )


def tokens_of(windows: list[ft.losses.Batch]) -> int:
    return sum(batch["inputs"].numel() for batch in windows)
