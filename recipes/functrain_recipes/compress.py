"""One-shot sparsity and quantization, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import functrain as ft
from functrain_recipes.common import compressing, loading, one_shot, results, training
from functrain_recipes.common.command import Command
from functrain_recipes.common.compressing import CompressOptions

MOST_TOKENS = 65_536


@dataclass(frozen=True, kw_only=True)
class Options(one_shot.OneShotOptions, CompressOptions):
    """Sparsify and quantize the matrices inside the blocks, calibrated on text or on instruction records."""

    out: str = "runs/compress"
    """The run folder. The same command again resumes it."""


def main(given: Options) -> dict[str, Any] | None:
    compressing.check(given)
    base = loading.load_paged(given)
    options = compressing.resolve(given, base, "refit")
    if not compressing.asked_for(options):
        raise ft.InputError("There is nothing to do: --sparse-fmt is dense, and no --quant-cfg is given.")
    options, length = one_shot.resolve(options, base, given.export_dtype or base.stored_dtype)
    config = training.identify("compress", given, options, adjustable=("batch_size",))
    if options.dry_run:
        one_shot.announce_memory(options, base, length, options.calib_size, MOST_TOKENS)
        results.print_plan(
            options, config, [{"": "compressed", **results.sizes(base), **compressing.described(options)}]
        )
        return None

    data, windows = one_shot.load_data(options, base, length, options.calib_size, MOST_TOKENS)
    errors: dict[str, float] = {}

    def compress(original: ft.Bundle, folder: Path) -> ft.Bundle:
        model = compressing.with_format(options, original)
        return compressing.compressed(options, model, windows, folder, errors, options.stop_at)

    return one_shot.run(options, config, base, data, compress, facts=errors)


PUBLISHED = {"model": "meta-llama/Llama-2-7b-hf", "sparse_fmt": "sparsegpt", "length": 1024, "calib_size": 512}

COMMAND = Command(
    "compress",
    Options,
    main,
    compressing.ALIASES,
    {"published": PUBLISHED},
    example="--data my_text/ --pattern 2:4 --quant-cfg INT4_AWQ_CFG --out runs/small",
)

if __name__ == "__main__":
    COMMAND.run()
