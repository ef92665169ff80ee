"""One-shot sparsity and quantization, after the weight-sparsity example of NVIDIA's Model Optimizer."""

from __future__ import annotations

from dataclasses import dataclass, replace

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


def main(given: Options) -> ft.run.Result | None:
    given = training.as_begun(given, compressing.EARLIER)
    compressing.check(given)
    base = loading.load_paged(given)
    options = compressing.resolve(given, base, "refit")
    if not compressing.asked_for(options):
        raise ft.InputError("There is nothing to do: --sparse-fmt is dense, and no --quant-cfg is given.")
    length, dtype = loading.choose_length(given, base, 512), given.export_dtype or base.stored_dtype
    options = replace(options, length=length, dtype=loading.choose_device(given)[1], export_dtype=dtype)  # type: ignore[arg-type]
    config = training.identify("compress", given, options, adjustable=("batch_size", "first batch"))
    if options.dry_run:
        one_shot.announce_memory(options, base, length, options.calib_size, MOST_TOKENS)
        results.print_plan(
            options, config, [{"": "compressed", **results.sizes(base), **compressing.described(options)}]
        )
        return None

    data, windows = load_data(options, base, length)
    base = compressing.with_format(options, base)
    stage, columns = compressing.stage(options, base.decoder, windows, last=True, stop_at=options.stop_at)
    return one_shot.run(options, config, base, data, stage, columns)


def load_data(options: Options, base: ft.Bundle, length: int) -> tuple[ft.data.Data, list[ft.losses.Batch]]:
    """The data, and the batches to calibrate on."""
    return one_shot.load_data(options, base, length, options.calib_size, MOST_TOKENS)


PUBLISHED = {"model": "meta-llama/Llama-2-7b-hf", "sparse_fmt": "sparsegpt", "length": 1024, "calib_size": 512}

COMMAND = Command(
    "compress",
    Options,
    main,
    compressing.ALIASES,
    {"published": PUBLISHED, "0.1": compressing.EARLIER},
    example="--data my_text/ --quant-cfg INT4_AWQ_CFG --out runs/small",
)

if __name__ == "__main__":
    COMMAND.run()
