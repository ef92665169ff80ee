"""How much the peak memory of a command grows for each parameter that more depth adds.

The models have fresh weights in bfloat16. Each command runs in a new process, on a few windows.
"""

import argparse
import tempfile
from pathlib import Path

import functrain as ft
from functrain_recipes.cli import main as run_command
from side_by_side import in_new_process, peak_bytes, verdict

SHAPE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "max_position_embeddings": 128,
}
COMMANDS = {
    "quantize": "quantize --format q4_0",
    "several": "quantize --format q4_0 q8_0 w8a16",
    "compress": "compress --sparse-fmt sparsegpt --quant-cfg INT4_AWQ_CFG",
    "shrink": "shrink --target-mlp-dim 1024 --prune-shots 1 --ft-tokens 0",
}
BYTES_AT_MOST = 1.5


def peak(words: list[str]) -> int:
    run_command(words)
    return peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=list(COMMANDS), default=list(COMMANDS))
    parser.add_argument("--layers", nargs=2, type=int, default=[6, 30])
    options = parser.parse_args()
    sizes = []
    met = []
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(2000)))
        for layers in options.layers:
            bundle = ft.load(SHAPE | {"num_hidden_layers": layers}, tokenizer="bytes")
            ft.save(Path(folder, str(layers)), bundle, dtype="bfloat16")
            sizes.append(ft.tree.size(bundle.params))
        for name in options.commands:
            words = f"{COMMANDS[name]} --data {text} --length 64 --calib-size 4 --eval-windows 2"
            less, more = (
                in_new_process(peak, f"{words} --model {folder}/{layers} --out {folder}/{name}-{layers}".split())
                for layers in options.layers
            )
            print(f"{name}: {less / 1e6:,.0f} MB for {sizes[0]:,} parameters, {more / 1e6:,.0f} MB for {sizes[1]:,}")
            met.append(verdict("Bytes a parameter", (more - less) / (sizes[1] - sizes[0]), at_most=BYTES_AT_MOST))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
