"""SmolLM2-135M under each sparsity method and each format: its perplexity as loaded from disk, and its bytes there.

It calibrates on 32 evenly spaced windows of 512 from one text, and scores the first 16 of another.
"""

import argparse
import tempfile
from pathlib import Path

import functrain as ft

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 512
TARGETS = {"sparse_magnitude": (1379, 1525), "wanda": (165.3, 182.7), "sparsegpt": (0, 100), "refit": (0, 68)}
ROWS = [
    "dense",
    *TARGETS,
    *(f"{method}+{format}" for method in ("dense", "refit") for format in ft.quant.format_names("modelopt")),
]
ROWS += ["dense+INT4_AWQ_CFG+gptq", "refit+INT4_AWQ_CFG+gptq"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="WikiText-2's validation split, as one text file")
    parser.add_argument("test", help="its test split")
    parser.add_argument("--rows", nargs="+", default=ROWS, help="each METHOD[+FORMAT[+ROUNDING]]")
    parser.add_argument("--smooth-alpha", type=float, default=1.0)
    parser.add_argument("--ridge", type=float, help="by default chosen for each matrix")
    options = parser.parse_args()
    base = ft.load(MODEL)
    met = True
    data = ft.data.prepare(
        options.calibration, base.tokenizer, length=LENGTH, batch_size=2, eval_text=options.test, eval_windows=16
    )
    for row in options.rows:
        settings = dict(zip(("method", "format", "rounding"), row.split("+"), strict=False))
        small = ft.compress(
            base,
            data.calibration(32),
            smooth_alpha=options.smooth_alpha,
            ridge=options.ridge,
            **settings,
        )
        with tempfile.TemporaryDirectory() as folder:
            ft.save(folder, small)
            saved = ft.load(folder)
            size = Path(folder, "model.safetensors").stat().st_size
            beside = sum(file.stat().st_size for file in Path(folder).glob("functrain.*"))
        params = ft.quant.rounded(saved.model, saved.params)
        perplexity = ft.evaluate.perplexity(saved.model, params, data.held_out)["perplexity"]
        low, high = TARGETS.get(row, (0, float("inf")))
        met &= low <= perplexity <= high
        missed = "" if low <= perplexity <= high else "  MISSED"
        print(
            f"{row:<36}{perplexity:10.2f}{size / 1e6:8.1f} MB, and {beside / 1e6:4.1f} MB beside it{missed}", flush=True
        )
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
