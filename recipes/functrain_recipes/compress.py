"""One-shot sparsity and quantization, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import functrain as ft
from functrain_recipes.command_line import results
from functrain_recipes.command_line.command import Command
from functrain_recipes.options import compression, one_shot, plans
from functrain_recipes.options.compression import CompressOptions
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.run import identify, in_run_folder

MOST_TOKENS = 65_536


@dataclass(frozen=True, kw_only=True)
class Options(one_shot.OneShotOptions, CompressOptions):
    """Sparsify and quantize the matrices inside the blocks, calibrated on text or on instruction records."""

    out: str = "runs/compress"
    """The run folder. The same command again resumes it."""


@in_run_folder
def main(given: Options) -> dict[str, Any] | None:
    compression.check(given)
    base = given.loader.load_paged()
    options = compression.resolve(given, base, "refit")
    if not compression.asked_for(options):
        raise ft.InputError("There is nothing to do: --sparse-fmt is dense, and no --quant-cfg is given.")
    options, length = one_shot.resolve(options, base, given.export_dtype or base.stored_dtype)
    config = identify("compress", given, options, adjustable=("batch_size",))
    if options.dry_run:
        one_shot.announce_memory(options, base, length, options.calib_size, MOST_TOKENS)
        plans.print_plan(config, [{"": "compressed", **plans.sizes(base), **compression.described(options)}])
        return None

    data, windows = one_shot.load_data(options, base, length, options.calib_size, MOST_TOKENS)
    errors: dict[str, float] = {}

    def compress(original: ft.Bundle, folder: Path) -> ft.Bundle:
        model = compression.with_format(options, original)
        return compression.compressed(options, model, windows, folder, errors, options.stop_at)

    summary = one_shot.run(options, config, base, data, compress, facts=errors)
    both = bool(options.pattern and options.quant_cfg)
    removal = results.Removal(could_sample=not is_sampled(options.data), trains=False, sparse_and_quantized=both)
    results.conclude(options.out, summary, push_to_hub=options.push_to_hub, removal=removal)
    return summary


PUBLISHED = {"model": "meta-llama/Llama-2-7b-hf", "sparse_fmt": "sparsegpt", "length": 1024, "calib_size": 512}

COMMAND = Command(
    "compress",
    Options,
    main,
    compression.ALIASES,
    {"published": PUBLISHED},
    example="--data my_text/ --pattern 2:4 --quant-cfg INT4_AWQ_CFG --out runs/small",
)

if __name__ == "__main__":
    COMMAND.run()
