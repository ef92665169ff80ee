"""A usual job beside one of ten times the corpus, records, depth, steps or windows, each in a new process."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import functrain as ft
from side_by_side import in_new_process, peak_bytes, verdict

MODEL = "tiny-llama"
LENGTH = 64
TIME_AT_MOST = 12
FLAT_AT_MOST = 1.1

Job = Callable[[], object]


def documents(folder: Path, megabytes: int) -> Path:
    text = "def add(a, b):\n    return a + b\n" * 31
    return jsonl(folder, ({"text": f"{number:08d}{text}"} for number in range(1000 * megabytes)))


def jsonl(folder: Path, rows: Iterable[dict[str, str]]) -> Path:
    with (folder / "data.jsonl").open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in rows)
    return folder / "data.jsonl"


def corpus(streaming: bool, folder: Path, megabytes: int) -> Job:
    """From the file to a batch at the end of the first epoch, as a resumed run would draw it."""
    text = ft.data.Text(documents(folder, megabytes), streaming=streaming)
    tokenizer = ft.load(MODEL).tokenizer
    last = megabytes * 10**6 // (512 * 8)
    return lambda: ft.data.prepare(text, tokenizer, length=512, batch_size=8).source({"batches": last, "kept": last})


def records(folder: Path, count: int) -> Job:
    rows = ({"instruction": f"Add {n} and 1.", "input": "Show how.", "output": f"{n + 1}. " * 30} for n in range(count))
    file = jsonl(folder, rows)
    tokenizer = ft.load(MODEL).tokenizer

    def prepare() -> object:
        examples = ft.data.tokenize_records(ft.data.read_records(str(file), on_disk=True), tokenizer, length=512)
        return ft.data.prepare_records(examples, batch_size=8, eval_records=32)

    return prepare


def japanese(folder: Path, megabytes: int) -> Job:
    """One line with no spaces, through a real tokenizer."""
    sentences = "".join(f"第{n}章では、小さな言語モデルの重みを減らす方法を説明します。" for n in range(10_000))
    with (folder / "text.txt").open("w") as stream:
        stream.writelines([sentences] * math.ceil(megabytes * 10**6 / len(sentences.encode())))
    tokenizer = ft.io.load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    return lambda: ft.data.prepare(str(folder / "text.txt"), tokenizer, length=512, batch_size=8).source(None)


def depth(folder: Path, layers: int) -> Job:
    (folder / "config.json").write_text(json.dumps(ft.models.SIZES[MODEL] | {"num_hidden_layers": layers}))
    base = ft.load(folder / "config.json")
    windows = ft.data.prepare(str(documents(folder, 1)), base.tokenizer, length=LENGTH, batch_size=8).calibration(32)
    ft.compress(base, windows[:1], method="sparsegpt")
    return lambda: ft.compress(base, windows, method="sparsegpt")


def steps(folder: Path, count: int) -> Job:
    """With a row for each step, a checkpoint for each hundred, and the report."""
    base = ft.load(MODEL)
    source = ft.data.prepare(str(documents(folder, 1)), base.tokenizer, length=LENGTH, batch_size=2).source
    step = ft.make_step(ft.losses.next_token(base.model), ft.optim.adamw(1e-3))
    fit = partial(ft.fit, step, step.init(base.params), source, bundle=base, save_every=100, progress=False)
    fit(steps=2, out=folder / "warm-up")
    return partial(fit, steps=count, out=folder / "run")


def calibration(folder: Path, count: int) -> Job:
    base = ft.load(MODEL)
    data = ft.data.prepare(str(documents(folder, 1)), base.tokenizer, length=LENGTH, batch_size=8)
    ft.compress(base, data.calibration(8), method="sparsegpt")
    return lambda: ft.compress(base, data.calibration(count), method="sparsegpt")


JOBS = {
    "stored": (partial(corpus, False), 20, "MB"),
    "streamed": (partial(corpus, True), 20, "MB"),
    "records": (records, 50_000, "records"),
    "japanese": (japanese, 10, "MB"),
    "depth": (depth, 8, "layers"),
    "steps": (steps, 500, "steps"),
    "calibration": (calibration, 512, "windows"),
}
FLAT = ("streamed", "steps")
UNDER_A_GIGABYTE = ("records", "japanese")


def measure(name: str, size: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        job = JOBS[name][0](Path(folder), size)
        start = time.process_time()  # other work on the machine does not count
        job()
        return time.process_time() - start, peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    met = []
    for name in parser.parse_args().jobs:
        _, usual, unit = JOBS[name]
        found = {size: in_new_process(measure, name, size) for size in (usual, 10 * usual)}
        for size, (seconds, peak) in found.items():
            print(f"{f'{name}, {size:,} {unit}':<32}{seconds:8.2f} s of CPU {peak / 1e6:7.0f} MB")
        (seconds, peak), (more_seconds, higher_peak) = found.values()
        met.append(verdict(f"Time of {name}", more_seconds / seconds, at_most=TIME_AT_MOST))
        if name in FLAT:
            met.append(verdict(f"Peak memory of {name}", higher_peak / peak, at_most=FLAT_AT_MOST))
        if name in UNDER_A_GIGABYTE:
            met.append(verdict(f"Peak memory of {name}, in GB", higher_peak / 1e9, at_most=1))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
