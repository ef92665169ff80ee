"""Quantization for llama.cpp and for servers."""

from __future__ import annotations

import logging
import re
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from tyro.conf import Suppress

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count
from functrain_recipes.options import compression, gguf_like, one_shot, plans
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.refit import RefitOptions
from functrain_recipes.options.run import identify, in_run_folder

log = logging.getLogger("functrain")

MOST_TOKENS = 16_384
ADJUSTABLE = ("batch_size", "types")


@dataclass(frozen=True, kw_only=True)
class Options(one_shot.OneShotOptions, RefitOptions):
    """Quantize a model, and do nothing else. A GGUF format gives model.gguf, and a server format gives model/."""

    out: str = "runs/quantize"
    """The run folder. The same command again resumes it."""
    data: str = "self"
    """The text or records to calibrate on. By default the model samples its own text, so that the result is not
    specialized to one domain."""
    format: str | None = None
    """For llama.cpp: q8_0, q6_k, q5_k, q5_0, q4_k, iq4_nl, q4_0, iq4_xs or q3_k, or a mixture such as Q4_K_M. For vLLM:
    w4a16, w8a16, fp8-dynamic or w8a8-dynamic. By default the best GGUF type of 4 bits that the widths allow."""
    gguf_like: str | None = None
    """Take the layout and metadata from this F16 or BF16 file, which llama.cpp's converter wrote for this model or its
    base. It serves any family that llama.cpp knows. Even a dry run then reads the weights."""
    max_size: str | None = None
    """The largest size for the GGUF file, as in 80MB, or 30% of the original model's files. Each matrix's type is
    chosen to lose the least accuracy within that size."""
    keep_precision: tuple[str, ...] = ()
    """GLOB=NAME fixes the type of some matrices, as in embed=q8_0 or '*.down=f16'."""
    calib_size: Count | None = None
    """Evenly spaced windows or records to calibrate on. By default 16,384 tokens of text, or up to 512 records."""
    preset: Suppress[None] = None
    types: Suppress[tuple[str, ...]] = ()
    """A run records the types that it chose to meet --max-size, and reuses them when it resumes."""


@in_run_folder
def main(given: Options) -> dict[str, Any] | None:
    base = load(given)
    chosen = plan(given, base)  # before any work, so that a mistake shows at once
    options, length = one_shot.resolve(given, base, chosen.dtype)
    config = identify("quantize", given, options, ADJUSTABLE)
    if options.dry_run:
        one_shot.announce_memory(options, base, length, options.calib_size, MOST_TOKENS)
        plans.print_plan(config, described(ft.methods.prepared(base, chosen), chosen))
        if chosen.is_guess:
            log.info("These types are a guess. The run chooses them by how much each matrix matters, within that size.")
        return None

    data, windows = one_shot.load_data(options, base, length, options.calib_size, MOST_TOKENS)
    if chosen.is_guess:
        earlier = tuple(ft.run.first_options(options.out).get("types", ()))
        fixed = replace(given, format=None, keep_precision=given.keep_precision + earlier)
        chosen = plan(fixed, base) if earlier else plan(given, base, windows)
        options = replace(options, types=tuple(f"{name}={type}" for name, type in chosen.types.items()))
        config = identify("quantize", given, options, ADJUSTABLE)
    prepared = ft.methods.prepared(base, chosen)

    def quantize(original: ft.Bundle, folder: Path) -> ft.Bundle:
        types = Counter(chosen.types.get(name, chosen.dtype) for name in prepared.model.overlayable)
        counts = ", ".join(f"{count} in {name}" for name, count in types.most_common())
        log.info(f"Quantizing matrices to {chosen.bytes / 1e6:,.2f} MB: {counts}.")
        on_block = compression.stopping_at(options.stop_at, prepared.model)
        return ft.quantize(
            prepared, windows, chosen, ridge=options.ridge, folder=folder, on_block=on_block, donate=True, progress=True
        )

    config = replace(config, fingerprints=gguf_like.fingerprint(options.gguf_like))
    summary = one_shot.run(options, config, base, data, quantize)
    removal = results.Removal(could_sample=not is_sampled(options.data), trains=False)
    results.conclude(options.out, summary, push_to_hub=options.push_to_hub, removal=removal)
    return summary


def load(options: Options) -> ft.Bundle:
    """Return the model, with the layout of --gguf-like if that is given. In a dry run it has only shapes."""
    if options.gguf_like is None:
        return options.loader.load_paged(weights="shapes" if options.dry_run else "stored")
    format = ft.quant.FORMATS.get((options.format or "").lower())
    if format and format.family == "server":
        raise ft.InputError(f"--gguf-like makes a GGUF file, and {options.format} is a server's format.")
    base = replace(options.loader, dry_run=False).load_paged()
    base = gguf_like.with_layout(base, options.gguf_like, options.model)
    return base.to("meta") if options.dry_run else base


def plan(options: Options, base: ft.Bundle, windows: list[ft.losses.Batch] | None = None) -> ft.methods.ChosenTypes:
    """Choose each matrix's type. With no `windows` to measure on, the types for --max-size are a guess."""
    if malformed := [entry for entry in options.keep_precision if "=" not in entry]:
        raise ft.InputError(f"--keep-precision takes GLOB=NAME, as in embed=q8_0, and was given {malformed[0]!r}.")
    kept: dict[str, str] = {}
    for entry in options.keep_precision:
        kept.setdefault(*entry.rsplit("=", 1))
    try:
        return ft.methods.choose_types(
            base,
            options.format,
            max_size=max_bytes(options, base),
            keep_precision=kept,
            dtype=options.export_dtype,
            windows=windows or (),
            progress=True,
        )
    except ft.InputError as error:
        # The message may suggest a `shrink` command, with a placeholder for the model. Since `shrink` refuses a
        # quantized model, the name is filled in only for an unquantized one.
        is_quantized = base.model.linear is base.model.overlays
        if is_quantized:
            raise
        raise ft.InputError(str(error).replace("UNQUANTIZED_MODEL", shlex.quote(options.model))) from None


def max_bytes(options: Options, base: ft.Bundle) -> int | None:
    """Return --max-size in bytes."""
    if options.max_size is None:
        return None
    pattern = r"(?P<number>\d+\.?\d*|\.\d+) ?(?:(?P<percent>%)|(?P<prefix>[KMG]?)(?P<binary>I?)B?)"
    size = re.fullmatch(pattern, options.max_size.strip().upper())
    if not size:
        raise ft.InputError(f"--max-size {options.max_size!r} is not a size. Write it as in 80MB, 1.5GB or 30%.")
    number = Decimal(size["number"])
    if size["percent"]:
        return int(number * source_bytes(options, base) / 100)
    thousand = 1024 if size["binary"] else 1000
    return int(number * thousand ** ["", "K", "M", "G"].index(size["prefix"]))


def source_bytes(options: Options, base: ft.Bundle) -> int:
    """Return the size of the original model's files, or an estimate if it has none here."""
    is_fetched = Path(options.model).exists() or not options.dry_run  # a dry run fetches no weights from the Hub
    stored = ft.io.weight_bytes(options.model, options.commit or options.revision) if is_fetched else None
    return stored or ft.tree.size(base.params) * (4 if base.stored_dtype == "float32" else 2)


def described(base: ft.Bundle, chosen: ft.methods.ChosenTypes) -> list[dict[str, object]]:
    """Return a row for each kind of matrix and type, and one for the whole."""
    counts: Counter[tuple[str, str]] = Counter()
    weights: Counter[tuple[str, str]] = Counter()
    for name in base.model.overlayable:
        kind = re.sub(r"^blocks\.\d+", "*", name), chosen.types.get(name, chosen.dtype)
        counts[kind] += 1
        weights[kind] += base.params[f"{name}.weight"].numel()
    rows: list[dict[str, object]] = [
        {"": kind[0], "type": kind[1], "matrices": counts[kind], "parameters": weights[kind]} for kind in sorted(counts)
    ]
    whole = {"": "model.gguf" if chosen.is_gguf else "model/", "parameters": ft.tree.size(base.params)}
    return [*rows, whole | {"MB": f"{chosen.bytes / 1e6:,.2f}", "bytes": chosen.bytes}]


COMMAND = Command("quantize", Options, main, example="--model runs/small --max-size 80MB --out runs/tiny")

if __name__ == "__main__":
    COMMAND.run()
