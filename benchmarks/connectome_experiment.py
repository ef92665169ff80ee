"""The experiment of Kotar and Tuckute, small enough for a laptop, on the source of Python's standard library.

An outer loop finds a connectome on most of the files. On a few others, it, three controls and three other ways to
the same density then train, each with three seeds, and are scored on yet other files. Running it again resumes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import functrain as ft

MASK_METHODS = ("static", "magnitude", "rigl")
STARTS, SEEDS = ("init_pruned", "dense", "random", "shuffled_signs", *MASK_METHODS), (1, 2, 3)
SHARED = "--batch-size 8 --length 128 --eval-windows 128 --keep 1"
CORPUS_BYTES = {"inner": 100_000, "validation": 200_000}
FROM_EACH_FILE = 2000  # characters, so that a small corpus draws on many files


def functrain(words: str, *paths: object, threads: int | None = None) -> None:
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [sys.executable, "-m", "functrain_recipes", *words.split(), *map(str, paths)]
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)


def write_corpora(out: Path) -> None:
    """Three sets of shards, no two of which draw on the same file."""
    files = list(dict.fromkeys(document.content for document in ft.data.Text("builtin:python").documents()))
    random.Random(0).shuffle(files)
    corpora = {}
    for name, size in CORPUS_BYTES.items():
        chosen = [text for text in files if len(text) >= 4 * FROM_EACH_FILE][: size // FROM_EACH_FILE]
        corpora[name] = [text[len(text) // 2 :][:FROM_EACH_FILE] for text in chosen]
        files = [text for text in files if text not in chosen]
    for name, texts in (corpora | {"outer": files}).items():
        if not (out / name).exists():
            (out / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            functrain("tokenize --data", out / f"{name}.jsonl", "--out", out / name)


def inner_loop(out: Path, steps: int, sparsity: float, start: str, seed: int) -> dict[str, np.ndarray]:
    method = f"dense --mask-method {start} --sparsity {sparsity:.4f}" if start in MASK_METHODS else start
    run = out / f"{start}-{seed}"
    words = f"pretrain {SHARED} --steps {steps} --init-method {method} --seed {seed}"
    data = ("--data", out / "inner", "--eval-data", out / "validation")
    functrain(words, "--eval-every", steps // 6, "--init-from", out / "connectome", *data, "--out", run, threads=1)
    return ft.load_metrics(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/connectome-experiment"))
    parser.add_argument("--outer-steps", type=int, default=800, help="of each of the six generations")
    parser.add_argument("--inner-steps", type=int, default=480)
    parser.add_argument("--at-once", type=int, default=2, help="inner runs side by side, on one thread each")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    options = parser.parse_args()
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    write_corpora(out)
    words = f"connectome {SHARED} --steps {options.outer_steps} --eval-every {options.outer_steps}"
    functrain(words, "--data", out / "outer", "--eval-data", out / "validation", "--out", out / "connectome")
    live = ft.masks.weights(ft.load(out / "connectome").masks)
    inner = partial(inner_loop, out, options.inner_steps, 1 - ft.tree.nonzeros(live) / ft.tree.size(live))
    with ThreadPoolExecutor(options.at_once) as pool:
        runs = {s: [pool.submit(inner, s, seed) for seed in SEEDS] for s in options.starts}

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    panel = figure.subplots()
    print("| Start | Best validation loss | Final validation loss | Final training loss |\n|---|---|---|---|")
    for start, futures in runs.items():
        columns = [future.result() for future in futures]
        known = ~np.isnan(columns[0]["validation/loss"])
        held, trained = (np.stack([c[name][known] for c in columns]) for name in ("validation/loss", "train/loss"))
        cells = (f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in (held.min(1), held[:, -1], trained[:, -1]))
        print(f"| `{start}` | {' | '.join(cells)} |")
        panel.plot(columns[0]["step"][known], held.mean(0), ".-", label=start)
        panel.fill_between(columns[0]["step"][known], held.min(0), held.max(0), alpha=0.2)
    panel.set(xlabel="step", ylabel="validation loss (mean and range of 3 seeds)")
    panel.grid(alpha=0.25)
    panel.legend()
    figure.savefig(out / "inner-loops.png", dpi=100)


if __name__ == "__main__":
    main()
