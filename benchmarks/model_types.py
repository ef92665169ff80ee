"""Every causal `model_type` of the installed transformers, on a small config, through two commands.

`finetune --lora-rank` must leave an adapter with which PEFT gives our logits. `quantize --format w4a16` must leave a
folder in which transformers gives our logits, and whose matrices are packed. A type may be refused instead, by name and
before any work. Anything else counts as wrong. Run it with the tests' folder on the PYTHONPATH.
"""

import argparse
import contextlib
import io
import re
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from torch import nn

import functrain as ft
from functrain_recipes.cli import main as functrain
from side_by_side import verdict
from small_configs import MODEL_TYPES, runnable, save
from wrapped_families import stock, tokenizer

TOKENS = torch.randint(3, 250, (2, 13), generator=torch.Generator().manual_seed(0))
SHORT = ["--length", "32", "--batch-size", "2", "--eval-windows", "2"]


class RefusedError(Exception):
    pass


def command(name: str, model: Path, out: Path, *flags: object) -> ft.Bundle:
    """Return the run's model. A refusal counts only if the run folder shows no work."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed), contextlib.redirect_stdout(printed):
            functrain([name, "--model", str(model), "--out", str(out), *SHORT, *map(str, flags)])
    except SystemExit as stop:
        message = printed.getvalue().splitlines()[-1]
        if stop.code == 2 and not (out / "metrics.jsonl").exists() and "Out of memory" not in message:
            raise RefusedError(message) from None
        if stop.code:
            raise AssertionError(f"It ended with status {stop.code}: {message}") from None
    for line in printed.getvalue().splitlines():
        if "PEFT cannot express this adapter" in line:  # The run says so before its first step, and merges it instead.
            raise RefusedError(line)
    return ft.load(out)


@torch.no_grad()
def distance(module: nn.Module, bundle: ft.Bundle) -> float:
    """Return the difference between the two models' logits, relative to their size."""
    expected = module(input_ids=TOKENS, use_cache=False).logits
    return float((bundle.model.apply(bundle.params, TOKENS) - expected).norm() / expected.norm())


def require_same_logits(module: nn.Module, bundle: ft.Bundle, original: Path) -> None:
    """The two must agree far more closely than the result does with the `original`, or the check could not fail."""
    error = distance(module, bundle)
    change = distance(stock(original), bundle)
    assert error < min(1e-3, change / 20), f"The logits differ by {error:.2g}, and from the original's by {change:.2g}."


def lora(model: Path, text: Path, out: Path) -> None:
    tuned = command(
        "finetune", model, out, "--data", text, "--steps", 2, "--lora-rank", 2, "--lr", 0.02, "--no-keep-best"
    )
    require_same_logits(PeftModel.from_pretrained(stock(model), out / "adapter"), tuned, model)


def w4a16(model: Path, text: Path, out: Path) -> None:
    quantized = command("quantize", model, out, "--data", text, "--calib-size", 4, "--format", "w4a16")
    assert b".weight_packed" in (out / "model" / "model.safetensors").read_bytes(), "No matrix is packed."
    require_same_logits(stock(out / "model"), quantized, model)


def outcome(check: Callable[[Path, Path, Path], None], *paths: Any) -> tuple[str, str]:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors draws progress bars.
            check(*paths)
    except RefusedError as refusal:
        return "refused", str(refusal)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "wrong", re.sub(r"\s+", " ", repr(error))[:300] + f" at {place.filename}:{place.lineno}"
    return "works", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=MODEL_TYPES)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    counts = Counter[str]()
    for model_type in options.types:
        module = runnable(model_type)
        if not isinstance(module, nn.Module):
            print(f"{model_type}: transformers does not run the small config", flush=True)
            continue
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            if not save(module, model_type, work / "model"):
                print(f"{model_type}: transformers does not load what it saved", flush=True)
                continue
            tokenizer().save_pretrained(work / "model")
            (work / "text.txt").write_text("".join(f"{n} and {n} are {2 * n}.\n" for n in range(200)))
            results = {
                check.__name__: outcome(check, work / "model", work / "text.txt", work / check.__name__)
                for check in (lora, w4a16)
            }
        for check, (kind, reason) in results.items():
            if kind != "works":
                print(f"{model_type}: {check} is {kind}. {reason}", flush=True)
        kinds = {kind for kind, _ in results.values()}
        counts[next(kind for kind in ("wrong", "refused", "works") if kind in kinds)] += 1

    print(f"Of {len(options.types)} types, transformers runs {counts.total()}: {dict(counts)}")
    met = verdict("Share that takes both", counts["works"] / counts.total(), at_least=0.9)
    raise SystemExit(not met or counts["wrong"] > 0)


if __name__ == "__main__":
    main()
