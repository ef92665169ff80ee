"""Quantization for llama.cpp and for servers."""

from __future__ import annotations

import logging
import re
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tyro.conf import Suppress

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.command_line.values import Count
from functrain_recipes.options import compression, gguf_like, one_shot, plans, targets
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.refit import RefitOptions
from functrain_recipes.options.run import identify, in_run_folder

log = logging.getLogger("functrain")

MOST_TOKENS = 16_384
ADJUSTABLE = ("batch_size", "types")


@dataclass(frozen=True, kw_only=True)
class Options(one_shot.OneShotOptions, RefitOptions):
    """Quantize a model, and do nothing else. A GGUF format gives model.gguf, and a server format gives model/.

    Several formats or sizes share most of the work. Each then has the model and the format in its name.
    """

    out: str = "runs/quantize"
    """The run folder. The same command again resumes it."""
    data: str = "self"
    """The text or records to calibrate on. By default the model samples its own text, so that the result is not
    specialized to one domain."""
    format: targets.OneOrSeveral = None
    """For llama.cpp: q8_0, q6_k, q5_k, q5_0, q4_k, iq4_nl, q4_0, iq4_xs, mxfp4-gguf, iq3_s, q3_k, iq3_xxs, q2_k,
    iq2_s, iq2_xs or iq2_xxs, or in capitals a mixture such as Q4_K_M, IQ3_XXS, Q2_K or IQ2_M. For vLLM:
    w4a16, w8a16, fp8-dynamic, w8a8-dynamic, nvfp4 or mxfp4. For mlx-lm: mlx-2 to mlx-6, or mlx-8. By default the best
    GGUF type of 4 bits that the widths allow. Name several to get a file for each."""
    gguf_like: str | None = None
    """Take the layout and metadata from this F16 or BF16 file, which llama.cpp's converter wrote for this model or its
    base. It serves any family that llama.cpp knows. Even a dry run then reads the weights."""
    max_size: targets.OneOrSeveral = None
    """The largest size for the GGUF file, as in 80MB, or 30% of the original model's files. Each matrix's type is
    chosen to lose the least accuracy within that size. Name several to get a file for each."""
    keep_precision: tuple[str, ...] = ()
    """GLOB=NAME fixes the type of some matrices, as in embed=q8_0 or '*.down=f16'."""
    calib_size: Count | None = None
    """Evenly spaced windows or records to calibrate on. By default 16,384 tokens of text, or up to 512 records."""
    preset: Suppress[None] = None
    types: Suppress[tuple[str, ...]] = ()
    """A run records the types that it chose to meet --max-size, and reuses them when it resumes."""


@in_run_folder
def main(given: Options) -> dict[str, Any] | None:
    format = targets.simplest("--format", given.format)
    given = replace(given, format=format, max_size=targets.simplest("--max-size", given.max_size))
    base = load(given)
    wanted = targets.by_label(given.format, given.max_size, partial(source_bytes, given, base))
    choices = plan(given, base, wanted)  # before any work, so that a mistake shows at once
    # The files keep their names if the model has moved since the run began.
    names = targets.file_names(ft.run.first_options(given.out).get("model", given.model), choices)
    has_several = len(choices) > 1
    options, length = one_shot.resolve(given, base, given.export_dtype if has_several else choices[""].dtype)
    config = identify("quantize", given, options, ADJUSTABLE)
    guessed = [label for label, chosen in choices.items() if chosen.is_guess]
    if options.dry_run:
        one_shot.announce_memory(options, base, length, options.calib_size, MOST_TOKENS)
        plans.print_plan(config, [row for label in choices for row in described(base, choices[label], names[label])])
        if guessed:
            log.info("These types are a guess. The run chooses them by how much each matrix matters, within that size.")
        return None

    data, windows = one_shot.load_data(options, base, length, options.calib_size, MOST_TOKENS)
    if guessed:
        choices |= measured(given, base, {label: wanted[label] for label in guessed}, windows)
        options = replace(options, types=as_recorded({label: choices[label] for label in guessed}))
        config = identify("quantize", given, options, ADJUSTABLE)
    config = replace(config, fingerprints=gguf_like.fingerprint(options.gguf_like))
    by_name = {names[label]: chosen for label, chosen in choices.items()}
    on_block = compression.stopping_at(options.stop_at, base.model)
    settings: dict[str, Any] = {"ridge": options.ridge, "on_block": on_block, "donate": True, "progress": True}

    def quantize(original: ft.Bundle, folder: Path) -> ft.Bundle:
        log.info(f"Quantizing matrices to {size_and_types(base, choices[''])}.")
        return ft.quantize(original, windows, choices[""], folder=folder, **settings)

    def quantize_each(original: ft.Bundle, folder: Path, missing: list[str]) -> ft.passes.Results:
        for name in missing:
            log.info(f"Quantizing {name} to {size_and_types(base, by_name[name])}.")
        to_make = {name: by_name[name] for name in missing}
        return ft.methods.quantize_each(original, windows, to_make, folder=folder, **settings)

    removal = results.Removal(could_sample=not is_sampled(options.data), trains=False)
    if has_several:
        dtypes = {name: chosen.dtype for name, chosen in by_name.items()}
        summary = one_shot.run_each(options, config, base, data, quantize_each, dtypes)
        results.conclude_several(options.out, summary, push_to_hub=options.push_to_hub, removal=removal)
    else:
        summary = one_shot.run(options, config, base, data, quantize)
        results.conclude(options.out, summary, push_to_hub=options.push_to_hub, removal=removal)
    return summary


def load(options: Options) -> ft.Bundle:
    """Return the model, with the layout of --gguf-like if that is given. In a dry run it has only shapes."""
    if options.gguf_like is None:
        return options.loader.load_paged(weights="shapes" if options.dry_run else "stored")
    for name in targets.listed(options.format):
        format = ft.quant.FORMATS.get((name or "").lower())
        if format and format.family in ("server", "mlx"):
            owner = "MLX's" if format.family == "mlx" else "a server's"
            raise ft.InputError(f"--gguf-like makes a GGUF file, and {name} is {owner} format.")
    base = replace(options.loader, dry_run=False).load_paged()
    base = gguf_like.with_layout(base, options.gguf_like, options.model)
    return base.to("meta") if options.dry_run else base


def plan(
    options: Options,
    base: ft.Bundle,
    wanted: dict[str, targets.Target],
    windows: list[ft.losses.Batch] | None = None,
) -> dict[str, ft.methods.ChosenTypes]:
    """Choose each matrix's type in each file. With no `windows` to measure on, the types for a size are a guess."""
    if malformed := [entry for entry in options.keep_precision if "=" not in entry]:
        raise ft.InputError(f"--keep-precision takes GLOB=NAME, as in embed=q8_0, and was given {malformed[0]!r}.")
    kept: dict[str, str] = {}
    for entry in options.keep_precision:
        kept.setdefault(*entry.rsplit("=", 1))
    try:
        return ft.methods.choose_each(
            base,
            wanted,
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


def measured(
    options: Options, base: ft.Bundle, wanted: dict[str, targets.Target], windows: list[ft.losses.Batch]
) -> dict[str, ft.methods.ChosenTypes]:
    """Choose the types by measuring on `windows`, unless the run has recorded its choice already."""
    recorded = ft.run.first_options(options.out).get("types", ())
    if not recorded:
        return plan(options, base, wanted, windows)
    choices: dict[str, ft.methods.ChosenTypes] = {}
    for label, target in wanted.items():
        prefix = label_prefix(label)
        types = tuple(entry.removeprefix(prefix) for entry in recorded if entry.startswith(prefix))
        fixed = replace(options, keep_precision=options.keep_precision + types)
        choices |= plan(fixed, base, {label: target._replace(format=None)})
    return choices


def as_recorded(choices: dict[str, ft.methods.ChosenTypes]) -> tuple[str, ...]:
    """Return the types as the run records them, in the form of --keep-precision."""
    return tuple(
        f"{label_prefix(label)}{name}={type}" for label in choices for name, type in choices[label].types.items()
    )


def label_prefix(label: str) -> str:
    """Return what a run with several files puts before each recorded type of one file."""
    return f"{label}:" if label else ""


def source_bytes(options: Options, base: ft.Bundle) -> int:
    """Return the size of the original model's files, or an estimate if it has none here."""
    is_fetched = Path(options.model).exists() or not options.dry_run  # a dry run fetches no weights from the Hub
    stored = ft.io.weight_bytes(options.model, options.commit or options.revision) if is_fetched else None
    return stored or ft.tree.size(base.params) * (4 if base.stored_dtype == "float32" else 2)


def size_and_types(base: ft.Bundle, chosen: ft.methods.ChosenTypes) -> str:
    types = Counter(chosen.types.get(name, chosen.dtype) for name in base.model.overlayable)
    counts = ", ".join(f"{count} in {name}" for name, count in types.most_common())
    return f"{chosen.bytes / 1e6:,.2f} MB: {counts}"


def described(original: ft.Bundle, chosen: ft.methods.ChosenTypes, file: str) -> list[dict[str, object]]:
    """Return a row for each kind of matrix and type, and one for the whole `file`."""
    base = ft.methods.prepared(original, chosen)
    counts: Counter[tuple[str, str]] = Counter()
    weights: Counter[tuple[str, str]] = Counter()
    for name in base.model.overlayable:
        kind = re.sub(r"^blocks\.\d+", "*", name), chosen.types.get(name, chosen.dtype)
        counts[kind] += 1
        weights[kind] += base.params[f"{name}.weight"].numel()
    rows: list[dict[str, object]] = [
        {"": kind[0], "type": kind[1], "matrices": counts[kind], "parameters": weights[kind]} for kind in sorted(counts)
    ]
    whole = {"": f"{file}.gguf" if chosen.is_gguf else f"{file}/", "parameters": ft.tree.size(base.params)}
    return [*rows, whole | {"MB": f"{chosen.bytes / 1e6:,.2f}", "bytes": chosen.bytes}]


COMMAND = Command("quantize", Options, main, example="--model runs/small --max-size 80MB --out runs/tiny")

if __name__ == "__main__":
    COMMAND.run()
