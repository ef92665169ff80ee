"""This runs in mlx-lm's environment. It has no torch, so results go to a safetensors file beside each folder.

`run FOLDER...` gives each folder's logits for `TOKENS`, and the weights that `mlx` unpacks from it.
`convert SOURCE MODE FOLDER ...` makes folders with mlx-lm's own converter, and then does the same.
"""

import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm import convert, load
from mlx_lm.utils import load_model

TOKENS = [(7 * place**2 + 3) % 251 for place in range(12)]


def run(folder):
    model, _ = load(folder) if Path(folder, "tokenizer.json").exists() else load_model(Path(folder))
    model.set_dtype(mx.float32)
    results = {"logits": model(mx.array([TOKENS])), "tokens": mx.array([TOKENS])}
    for name, layer in model.named_modules():
        if "scales" in layer:
            settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode, "dtype": mx.float32}
            results[name] = mx.dequantize(layer.weight, layer.scales, layer.get("biases"), **settings)
    mx.save_safetensors(f"{folder}.safetensors", results)


if __name__ == "__main__":
    command, *folders = sys.argv[1:]
    if command == "convert":
        for source, mode, folder in zip(folders[::3], folders[1::3], folders[2::3], strict=True):
            convert(source, folder, quantize=True, q_mode=mode, q_group_size=None, q_bits=None)
        folders = folders[2::3]
    for folder in folders:
        run(folder)
