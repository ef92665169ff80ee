"""What `compress` and `finetune` share: the options of sparsity and quantization, and the stage that applies them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

import functrain as ft
from functrain_recipes.common.command import Range
from functrain_recipes.common.options import Count, RefitOptions, RestoreOptions

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class CompressOptions(RefitOptions, RestoreOptions):
    sparse_fmt: Literal["refit", "sparsegpt", "wanda", "sparse_magnitude", "dense"] | None = None
    """How to sparsify; dense is not at all. By default refit, in finetune only with a --pattern.
    A sparse model that is given --quant-cfg alone keeps its pattern."""
    pattern: str | None = None
    """N:M keeps N of each M inputs of a row, and a share such as 0.7 removes that much anywhere. By default 2:4."""
    quant_cfg: str | None = None
    """INT8_DEFAULT_CFG, INT8_SMOOTHQUANT_CFG, FP8_DEFAULT_CFG, INT4_AWQ_CFG or W4A8_AWQ_BETA_CFG."""
    rounding: Literal["nearest", "gptq"] = "nearest"
    """gptq lets each weight make up for the rounding of those before it."""
    group_size: Count | None = None
    """Inputs that share an int4 scale. By default the largest of 128, 64 and 32 that divides the model's widths."""
    smooth_alpha: Annotated[float, Range(0, 1, closed=True)] = 1.0
    """SmoothQuant's exponent: 1 is Model Optimizer's, and 0.5 the paper's."""
    calib_size: Count | None = None
    """Evenly spaced windows or records to calibrate on. By default up to 512, or 65,536 tokens of text."""


MOST_ROWS = 512
"""To calibrate on, by default."""

EARLIER = {"ridge": 0.01}
"""The default method of functrain 0.1."""

ALIASES = {"--sparsity-fmt": "--sparse-fmt", "--model-name-or-path": "--model", "--output-dir": "--out"}
ALIASES |= {"--model-max-length": "--length"}

Options = TypeVar("Options", bound=CompressOptions)


def check(options: CompressOptions) -> None:
    """The mistakes that show without the model."""
    if options.pattern is not None:
        ft.sparse.Pattern.parse(options.pattern)
        if options.sparse_fmt == "dense":
            log.warning("--pattern has no effect with --sparse-fmt dense.")
    if options.quant_cfg is not None:
        ft.quant.Format(options.quant_cfg)


def resolve(given: Options, base: ft.Bundle, usual_method: str) -> Options:
    """A quantized model that is compressed again keeps its format, unless it is given another."""
    quantizing_a_sparse_model = given.quant_cfg and ft.masks.weights(base.masks)
    method = given.sparse_fmt or ("refit" if given.pattern else "dense" if quantizing_a_sparse_model else usual_method)
    own = ft.quant.format_of(base.model) if method != "dense" and not given.quant_cfg else None
    name = own.name if own else given.quant_cfg
    grouped = name and ft.quant.Format(name).weights[0].per == "group"
    usual_group = own.group_size if own else ft.compression.usual_group_size(base.decoder, base.params)
    if not name and given.rounding == "gptq":
        raise ft.InputError("--rounding gptq has nothing to round to. Name a format with --quant-cfg.")
    if given.quant_cfg and method != "dense" and not (given.sparse_fmt or given.pattern):
        log.warning(
            "--quant-cfg also applies 2:4 sparsity, which costs far more. To quantize alone: --sparse-fmt dense"
        )
    if method != "dense" and not name and ft.quant.step_names(base.params):
        log.warning("Sparsifying drops this model's quantizers. Run `functrain quantize` on the result.")
    if given.group_size and not grouped:
        log.warning("--group-size has no effect without an int4 format.")
    resolved: dict[str, Any] = {
        "sparse_fmt": method,
        "pattern": None if method == "dense" else given.pattern or "2:4",
        "quant_cfg": name,
        "group_size": given.group_size or usual_group if grouped else None,
    }
    return replace(given, **resolved)


def described(options: CompressOptions) -> dict[str, str]:
    """The columns of a plan."""
    sparsity = f"{ft.sparse.Pattern.parse(options.pattern)} by {options.sparse_fmt}" if options.pattern else "-"
    return {"sparsity": sparsity, "format": options.quant_cfg or "-"}


def asked_for(options: CompressOptions) -> bool:
    return bool(options.pattern or options.quant_cfg)


def with_format(options: CompressOptions, base: ft.Bundle) -> ft.Bundle:
    """The model with the new format as its `linear`, whose quantizers stay off until compression adds their scales."""
    if not asked_for(options):
        return base
    model, params = ft.quant.unquantized(base.decoder, base.params)
    if not options.quant_cfg:
        return replace(base, model=model, params=params)
    format = ft.quant.Format(options.quant_cfg, options.group_size or 128)
    return replace(base, model=replace(model, linear=format), params=params)


def idle_step(base: ft.Bundle) -> ft.train.Step:
    """For a stage that takes no steps, and so needs no moments."""
    return ft.make_step(ft.losses.next_token(base.model), ft.optim.chain(), frozen=base.frozen)


def stopping_at(stop_at: int | None, model: ft.models.Decoder) -> Callable[[], None]:
    """To call after each block."""
    blocks = itertools.count(1)

    def on_block() -> None:
        if stop_at and stop_at <= next(blocks) < model.config.layers:
            raise ft.run.Stopped

    return on_block


def stage(
    options: CompressOptions, model: ft.models.Decoder, windows: list[ft.losses.Batch], *, last: bool,
    stop_at: int | None = None,
) -> tuple[ft.run.Stage, ft.run.Columns]:  # fmt: skip
    """The first stage of a run, which has no steps, and the columns that give each matrix's error."""
    errors, on_block = dict[str, float](), stopping_at(stop_at, model)

    def begin(state: ft.TrainState) -> ft.TrainState:
        plan = ", ".join(part for part in described(options).values() if part != "-")
        log.info(f"Compressing to {plan}, calibrated on {sum(len(batch['inputs']) for batch in windows):,} rows.")
        found = ft.compress(
            model, state.params, windows, method=options.sparse_fmt or "dense", pattern=options.pattern or "2:4",
            rounding=options.rounding, smooth_alpha=options.smooth_alpha, masks=ft.masks.weights(state.masks),
            ridge=options.ridge,
            donate=True, on_block=on_block, folder=ft.run.blocks_folder(vars(options)["out"]), progress=True,
        )  # fmt: skip
        errors.update(found.errors)
        return state._replace(params=found.params, masks=found.masks)

    def columns(state: ft.TrainState) -> Mapping[str, float]:
        return {f"error/{name}": error for name, error in errors.items()}

    return ft.run.Stage(1, last=last, begin=begin, own_folder=not last), columns


def tokens_of(windows: list[ft.losses.Batch]) -> int:
    return sum(batch["inputs"].numel() for batch in windows)
