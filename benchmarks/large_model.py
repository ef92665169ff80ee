"""A model of Llama-2-7B's shape, with fresh weights in bfloat16, quantized to `q4_0` and loaded by llama.cpp.

It needs 50 GB of disk in `--work`, and llama.cpp on the PATH. Running it again resumes.
"""

import argparse
import subprocess
from dataclasses import replace
from pathlib import Path

import functrain as ft
from functrain._runtime.paged import page
from side_by_side import in_new_process, peak_bytes, verdict

SHAPE = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}


def write(folder: Path, layers: int) -> int:
    shapes = ft.load(SHAPE | {"num_hidden_layers": layers}, tokenizer="bytes", weights="shapes")
    params = shapes.decoder.init(0, lambda leaf: page(leaf.bfloat16()).float())
    ft.save(folder, replace(shapes, params=params), dtype="bfloat16")
    return ft.tree.size(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    source, blocks, file = (options.work / name for name in ("source", "blocks", "model.gguf"))
    if not source.exists():
        print(f"{in_new_process(write, source, options.layers):,} parameters", flush=True)
    base = ft.load(source, paged=True)
    windows = list(ft.data.windows("builtin:python", base.tokenizer, length=32, limit=4, batch_size=4))
    ft.save(file, ft.quantize(base, windows, "q4_0", folder=blocks, donate=True, progress=True), overwrite=True)
    met = verdict("Peak in GB", peak_bytes() / 1e9, at_most=8)
    subprocess.run(["llama-bench", "-m", file, "-p", "4", "-n", "4", "-r", "1"], check=True)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
