"""What `pretrain` and `connectome` share: their options, the original's spellings, evaluation and throughput."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, TypeVar

import functrain as ft
from functrain_recipes.command_line.spellings import Spellings, value_of, without_effect
from functrain_recipes.command_line.values import Amount, Count, ScheduleName, Share
from functrain_recipes.options import fitting, optimizing, training
from functrain_recipes.options.data import is_sampled
from functrain_recipes.options.model import is_fresh
from functrain_recipes.options.training import TrainOptions

log = logging.getLogger("functrain")


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainOptions):
    model: str = "mini-connectome"
    """A built-in size or a config's JSON file for fresh weights, or the Hub id or folder of a trained model."""
    vocab_size: Count | None = None
    """The vocabulary of fresh weights, to fit token shards. By default the model's, or a larger --tokenizer's."""
    steps: Count = 1000
    """Optimizer steps; in connectome, those of each generation."""
    batch_size: Count = 16
    """Rows in one optimizer step."""
    schedule: ScheduleName = "hold"
    """How the learning rate decays after the warm-up. hold keeps the peak until the warm-down, which is linear."""
    beta2: Share = 0.95
    """Adam's second decay."""
    eval_batches: Count | None = None
    """How many leading batches of training and of validation data to evaluate; it overrides --eval-windows."""
    accelerator_type: str | None = None
    """The GPU whose peak FLOP/s is used for MFU: A40, A100, H100-PCIe or H100-SXM. By default the peak is looked up
    by the device's name, or else measured by timing a matmul."""
    watts: Amount | None = None
    """The machine's power, for an estimate of energy where no counter is readable."""


Options = TypeVar("Options", bound=PretrainOptions)

ADJUSTABLE = ("accelerator_type", "watts")
_GPT2_VOCABULARIES = (50257, 50304)


def load_model(options: PretrainOptions, **how: Any) -> ft.Bundle:
    base = options.loader.load(vocab=options.vocab_size, **how)
    as_published = base.config["model_type"] == "connectome_gpt" and base.model.vocab in _GPT2_VOCABULARIES
    if base.tokenizer is None and as_published and not (options.dry_run or is_sampled(options.data)):
        text = options.text()
        if not text.shards() and (ft.data.holds_records(text) or isinstance(next(text.documents()).content, str)):
            log.info("The model has no tokenizer and GPT-2's vocabulary size, so it gets GPT-2's tokenizer.")
            return replace(base, tokenizer=ft.io.load_tokenizer("openai-community/gpt2"))
    return base


def require_unquantized(bundle: ft.Bundle) -> None:
    format = ft.quant.format_of(bundle.model)
    if format or ft.quant.step_names(bundle.params):
        name = f" ({format.name})" if format else ""
        raise ft.InputError(f"This model is quantized{name}, and new wiring would not fit its ranges.")


def resolve(given: Options, base: ft.Bundle, from_scratch: bool = False, **defaults: Any) -> Options:
    """Work out the options that were not given.

    Pretrained weights get a lower default learning rate than fresh ones. `from_scratch` says that the weights are
    reinitialized, so they count as fresh.
    """
    if given.accelerator_type and not ft.run.known_peak(given.accelerator_type):
        log.warning(f"The peak of a {given.accelerator_type} is not known, so MFU goes by the device at hand.")
    fresh = from_scratch or is_fresh(given.model)
    lr = optimizing.default_lr(given, adam=1.8e-3 if fresh else 1e-4, sgdm=0.3 if fresh else 0.03)
    options = training.resolve(given, base, length=128, lr=lr, **defaults)
    if options.eval_batches:
        return replace(options, eval_windows=options.eval_batches * options.batch_size)
    return options


def measures(options: PretrainOptions, base: ft.Bundle, run: fitting.Run) -> dict[str, Any]:
    """Return the arguments of `fit` that evaluate on held-out and on training data, and that measure throughput."""
    assert options.length and options.eval_windows, "resolve first"
    leading = run.data.leading(options.eval_windows)

    def evaluate(state: ft.TrainState) -> dict[str, float]:
        held_out = run.evaluate(base, state)
        trained_on = ft.evaluate.perplexity(base.model, state.params, leading)
        return held_out | {"validation/loss": held_out["loss"], "train/loss": trained_on["loss"]}

    peak = ft.run.known_peak(options.accelerator_type or "")
    meter = ft.run.Meter(base.model, base.params, options.length, peak_flops=peak, watts=options.watts)
    return {"evaluate": evaluate, "meter": meter}


def _preset(name: str, rest: list[str]) -> list[str]:
    """Make --lr set --muon-lr too under --preset published, since the paper uses one rate for Muon and AdamW."""
    lr = value_of(rest, "--lr")
    if lr and name == "published":
        return ["--muon-lr", lr, *rest, "--preset", name]
    return [*rest, "--preset", name]


def _push_to_hf(wanted: str, rest: list[str]) -> list[str]:
    if wanted.lower() == "false":
        return rest
    out = value_of(rest, "--out")
    if not out:
        raise ft.InputError("--push_to_hf names the repository after the run. Give --run_name, or --push-to-hub.")
    return ["--push-to-hub", PurePath(out).name, *rest]


_WITHOUT_EFFECT = {
    "--num-workers": "shards are memory-mapped",
    "--debug": "it had none in the original",
    "--backend": "ranks use NCCL on GPUs and gloo on CPUs",
}

ALIASES: Spellings = {
    "--train-data-dir": "--data",
    "--val-data-dir": "--eval-data",
    "--num-iters": "--steps",
    "--warmup-iters": "--warmup",
    "--warmdown-iters": "--warmdown",
    "--decay-type": "--schedule",
    "--max-seq-length": "--length",
    "--per-device-batch-size": "--micro-batch-size",
    "--grad-clip": "--clip",
    "--random-seed": "--seed",
    "--save-frequency": "--save-every",
    "--eval-frequency": "--eval-every",
    "--log-frequency": "--log-every",
    **without_effect(_WITHOUT_EFFECT),
    "--preset": _preset,
    "--run-name": lambda name, rest: ["--out", name and f"out/{name}", *rest],
    "--push-to-hf": _push_to_hf,
}

PUBLISHED = {
    "model": "base-connectome",
    "batch_size": 512,
    "micro_batch_size": 16,
    "length": 1024,
    "lr": 0.0018,
    "muon_lr": 0.0018,
    "warmup": 250,
    "schedule": "hold",
    "eval_batches": 100,
}
