"""The peak memory of short runs, each in a new process, beside the lower bound that the command prints."""

import argparse
import contextlib
import io
import re
import runpy
import tempfile
from pathlib import Path

from functrain_recipes.cli import main as run_command
from side_by_side import in_new_process, peak_bytes, verdict

REQUESTS = runpy.run_path(str(Path(__file__).parents[1] / "examples/tool_requests.py"))
TEXT = "--length {length} --data " + argparse.__file__
TRAINING = (
    "--model {model} --out {out}/run --batch-size 2 --steps 3 --eval-windows 2 --eval-every 3 --save-every 3 " + TEXT
)
PASSES = "--model {model} --out {out}/run --calib-size 4 --eval-windows 2 " + TEXT
RUNS = {
    "plain": f"pretrain {TRAINING}",
    "teacher": f"pretrain --teacher self {TRAINING}",
    "kept teacher": f"pretrain --teacher self --teacher-top 32 {TRAINING}",
    "diagnose": f"diagnose {TRAINING}",
    "prune-train": f"prune-train --calib-size 4 {TRAINING}",
    "finetune": "finetune --model {model} --out {out}/run --data {out}/train.json --chat-template chatml --steps 6",
    "quantize": f"quantize {PASSES}",
    "compress": f"compress {PASSES}",
    "shrink": f"shrink --max-parameters 95% -k 1 --ft-tokens 0 {PASSES}",
    "eval": "eval --model {model} --windows 4 " + TEXT,
    "compare": "compare {model} {model} --windows 4 " + TEXT,
    "generate": "generate --model {model} --max-new-tokens 8",
    "export": "export {model} --out {out}/model.gguf",
}


def estimate_and_peak(words: list[str]) -> tuple[float, float]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        run_command(words)
    bounds = re.findall(r"needs at least ([\d.]+) (\w)B", said.getvalue())
    return max(float(number) * {"k": 1e-6, "M": 1e-3, "G": 1}[unit] for number, unit in bounds), peak_bytes() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", default="512")
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    options = parser.parse_args()
    met = []
    for name in options.runs:
        with tempfile.TemporaryDirectory() as out:
            REQUESTS["write"](Path(out), 100)
            estimate, peak = in_new_process(estimate_and_peak, RUNS[name].format(out=out, **vars(options)).split())
        print(f"{name}: {peak:.2f} GB, and a bound of {estimate:.2f}", flush=True)
        met.append(verdict("The bound over the peak", estimate / peak, at_most=1))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
