"""The options of `shrink`, and the original launcher's short ones."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Literal

from functrain import InputError
from functrain_recipes.options import Count, Share, TrainOptions, Whole
from functrain_recipes.words import value_of


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Remove attention heads and MLP width in several shots, with training after each, and then fine-tune.

    Short options: -a --target-mha-dim, -f --target-mlp-dim, -s --sparsity in percent, -k --prune-shots,
    -p --prune-mode, -m --mode, -n --eval-samples, -t --ft-tokens in billions, -d --data, -l --length, -g --batch-size,
    -b --micro-batch-size."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    """A Hub id, a model or run folder, or a built-in size such as tiny-llama for fresh weights."""
    out: str = "runs/shrink"
    """The run folder. The same command again resumes it, also in mid-shot."""
    sparsity: Share | None = None
    """The share to remove from both inner widths. Heads round to the nearest layout."""
    target_mha_dim: Count | None = None
    """The attention width to end at: heads x head size. It overrides --sparsity."""
    target_kv_heads: Count | None = None
    """The KV heads to end at. By default as many as the attention width allows."""
    target_mlp_dim: Count | None = None
    """The MLP width to end at. It overrides --sparsity."""
    prune_shots: Count = 4
    """How many cuts. One cut has no training of its own."""
    prune_mode: Literal["acts", "taylor", "magnitude", "random"] = "acts"
    """How heads and neurons are ranked. The last two are controls."""
    repair: bool = True
    """Refit what remains of a cut branch by least squares. --no-repair is the published method."""
    mode: Literal["prune", "ft", "all"] = "all"
    """The shots, the fine-tune, or both. ft carries on from the shots in --out, with their options."""
    calib_size: Count = 32
    """Evenly spaced windows of the training text to score on."""
    eval_windows: Count = 16
    """Held-out windows to evaluate on, apart from those."""
    prune_tokens: str = "100K"
    """Tokens to train on between the shots, as in 50000, 2M or 1B."""
    ft_tokens: str = "100K"
    """Tokens of the fine-tune."""
    steps: Whole = 0
    """Steps of the fine-tune, in place of --ft-tokens."""
    batch_size: Count = 2
    """Rows in one optimizer step."""
    beta2: Share = 0.95
    """Adam's second decay."""


CUTTING = (
    "model", "tokenizer", "sparsity", "target_mha_dim", "target_kv_heads", "target_mlp_dim", "prune_shots",
    "prune_mode", "repair", "calib_size", "prune_tokens",
)  # fmt: skip
"""The options that decide the shots, and that `--mode ft` therefore cannot change."""

PUBLISHED = {
    "model": "meta-llama/Llama-2-7b-hf", "target_mha_dim": 2048, "target_mlp_dim": 3072, "prune_shots": 8,
    "repair": False, "calib_size": 128, "eval_windows": 128, "prune_tokens": "1B", "ft_tokens": "50B",
    "length": 4096, "batch_size": 64, "micro_batch_size": 2, "lr": 5e-5, "streaming": True,
}  # fmt: skip

_SHORT = {
    "-a": "--target-mha-dim", "-f": "--target-mlp-dim", "-k": "--prune-shots", "-p": "--prune-mode", "-m": "--mode",
    "-n": "--eval-windows", "-d": "--data", "-l": "--length", "-g": "--batch-size", "-b": "--micro-batch-size",
    "-s": "--sparsity", "-t": "--ft-tokens",
}  # fmt: skip
_UNITS = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def token_count(text: str) -> int:
    unit = text[-1:].upper()
    try:
        count = int(Decimal(text[:-1] if unit in _UNITS else text) * _UNITS.get(unit, 1))
    except (InvalidOperation, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise InputError(f"{text!r} is not a number of tokens. Write it as in 50000, 2M or 1B.")
    return count


def original_spellings(words: list[str]) -> list[str]:
    spelled = []
    for before, word in zip(["", *words], words, strict=False):
        if word in ("-x", "-y", "-z"):
            raise InputError(f"{word} named a part of the model's path. Give all of it to --model.")
        spelled.append(_share(word) if before == "-s" else f"{word}B" if before == "-t" else _SHORT.get(word, word))
    carrying_on, out = value_of(spelled, "--mode") == "ft", Path(value_of(spelled, "--out") or Options.out)
    # What is typed must win over an overriding option from a preset or a saved config.
    if "--ft-tokens" in spelled:
        spelled = ["--steps", "0", *spelled]
    if "--sparsity" in spelled and not carrying_on:
        spelled = ["--target-mha-dim", "None", "--target-mlp-dim", "None", *spelled]
    if not carrying_on:
        return spelled
    if not (out / "config.json").exists():
        raise InputError(f"--mode ft has nothing to carry on from: {out} holds no shots. Run --mode prune first.")
    return ["--config", str(out / "config.json"), *spelled, "--out", str(out)]


def _share(percent: str) -> str:
    try:
        value = Decimal(percent.removesuffix("%"))
        if value == 0 or 1 <= value < 100:
            return str(value / 100)
    except InvalidOperation:
        pass
    raise InputError(f"-s takes a percentage from 1 to below 100, not {percent}. For a share, use --sparsity.")
