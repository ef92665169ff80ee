"""Our GGUF files beside those of `llama-imatrix` and `llama-quantize`, which must be on the PATH.

Both calibrate on the same 32 windows of 512 tokens, which the model writes. For a type, both give each tensor the same
type, and so have the same bytes. `llama-perplexity --kl-divergence` scores both against the unquantized file. Each file
is kept in `--work`, so a stopped run goes on.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

import torch

import functrain as ft

LENGTH = 512
TARGET = 0.7
TURNS = 7
SOURCE = "source.gguf"


def run(program: str, *arguments: object) -> str:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def calibration(base: ft.Bundle, work: Path, settings: list[object]) -> list[ft.losses.Batch]:
    """Our windows. llama.cpp's importance matrix is taken from their text."""
    if not (work / "windows.pt").exists():
        torch.save(ft.data.own_windows(base, 32, LENGTH, batch_size=2), work / "windows.pt")
    windows = torch.load(work / "windows.pt")
    if not (work / "imatrix.gguf").exists():
        text = "".join(base.tokenizer.stock.decode(row) for batch in windows for row in batch["inputs"].tolist())
        (work / "own.txt").write_text(text, encoding="utf-8")
        files = ["-m", work / SOURCE, "-f", work / "own.txt", "-o", work / "imatrix.gguf"]
        run("llama-imatrix", *files, "--parse-special", "--no-ppl", "--process-output", *settings)
    return windows


def theirs(base: ft.Bundle, row: str, work: Path) -> Path:
    if row.endswith("MB"):  # the smallest that it makes of 4 bits
        how = ["--pure", "iq4_nl"]
    elif row.count("_") == 2:
        how = [row]
    else:
        how = ["--pure", "--token-embedding-type", ft.methods.choose_types(base, row).types["embed"], row]
    file = work / f"theirs-{row}.gguf"
    if not file.exists():
        run("llama-quantize", "--imatrix", work / "imatrix.gguf", *how[:-1], work / SOURCE, work / "new", how[-1], 1)
        (work / "new").rename(file)
    return file


def kl(file: Path, text: Path, settings: list[object]) -> float:
    saved = file.with_name(f"{text.stem}.logits")
    if not saved.exists():
        run("llama-perplexity", "-m", file.with_name(SOURCE), "-f", text, "--kl-divergence-base", saved, *settings)
    printed = run("llama-perplexity", "-m", file, "--kl-divergence-base", saved, "--kl-divergence", *settings)
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", printed)[1])


def speeds(*files: Path) -> str:
    """Of the first file over those of the second, in many short turns, since a machine's speed drifts."""
    models = ",".join(map(str, files * TURNS))
    command = ["llama-bench", "-m", models, "-p", "16", "-n", "8", "-r", "1", "-t", "1", "--no-warmup", "-o", "json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    ours, others = torch.tensor([row["avg_ts"] for row in found]).view(TURNS, 2, 2).unbind(1)
    return "reads {:.2f} and writes {:.2f} times as fast".format(*(ours / others).median(0).values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="WikiText-2's test split, and Tiny Shakespeare")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", nargs="+", default=["q5_0", "q4_0", "iq4_nl", "Q4_K_M", "78MB"])
    parser.add_argument("--chunks", type=int, default=16, help="of each text")
    parser.add_argument("--dtype", default="float16", help="llama.cpp without F16C runs float32 experts much faster")
    parser.add_argument("--speed", action="store_true", help="run llama-bench, and no scoring")
    options = parser.parse_args()
    met = True
    base = ft.load(options.model, paged=True)
    work = options.work
    settings = ["-c", LENGTH, "-b", LENGTH, "-t", torch.get_num_threads()]
    if not (work / SOURCE).exists():
        ft.save(work / SOURCE, base, dtype=options.dtype)
    windows = calibration(base, work, settings)
    for row in options.rows:
        ours = work / f"ours-{row}.gguf"
        if not ours.exists():
            asked = {"max_size": int(float(row[:-2]) * 1e6)} if row.endswith("MB") else {"format": row}
            ft.save(ours, ft.quantize(base, windows, **asked))
        files = ours, theirs(base, row, work)
        cells = [" and ".join(f"{file.stat().st_size / 1e6:.2f}" for file in files) + " MB"]
        for text in () if options.speed else options.texts:
            own, other = (kl(file, text, [*settings, "--chunks", options.chunks]) for file in files)
            cells.append(
                f"{text.stem} {own:.4f} / {other:.4f} = {own / other:.2f}" + " MISSED" * (own > TARGET * other)
            )
            met &= own <= TARGET * other
        print(f"{row:<8}", *cells, *([speeds(*files)] if options.speed else ()), sep="   ", flush=True)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
