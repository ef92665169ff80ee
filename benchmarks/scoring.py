"""One shot with `acts` and repair: its time on SmolLM2-135M beside a transformers forward pass, and its memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import functrain as ft
from side_by_side import in_new_process, peak_bytes, race, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 512
WIDTHS = ft.prune.Widths(kv_heads=3, group=2, mlp=1152)
LOCAL_REFIT = {"score": "acts", "drift": False, "ridge": 0.01}
BLOCKS = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 256,
}


def windows(count: int, vocab: int) -> list[ft.losses.Batch]:
    tokens = torch.randint(vocab, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    return [ft.losses.token_batch(rows) for rows in tokens.split(2)]


def forward(count: int) -> Callable[[], float]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batches = windows(count, 49_152)
    return torch.no_grad()(lambda: sum(len(model(b["inputs"], use_cache=False).logits) for b in batches))


def shot(count: int) -> Callable[[], float]:
    base = ft.load(MODEL)
    batches = windows(count, 49_152)
    return lambda: ft.tree.size(ft.prune.shrink(base, batches, ft.prune.Goal(WIDTHS), **LOCAL_REFIT).params)


def extra_megabytes(layers: int, count: int) -> float:
    """Peak memory beyond the process with its model, and the hidden states, for blocks of SmolLM2's shape."""
    base = ft.load(BLOCKS | {"num_hidden_layers": layers})
    batches = windows(count, 256)
    before = peak_bytes()
    ft.prune.shrink(base, batches, ft.prune.Goal(WIDTHS), **LOCAL_REFIT, donate=True)
    return (peak_bytes() - before - 4 * count * (LENGTH - 1) * 576) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="0 measures memory alone")
    options = parser.parse_args()
    met = []
    if options.rounds:
        sides = {"transformers forward": partial(forward, options.windows), "shot": partial(shot, options.windows)}
        found = race(sides, options.rounds, warmup=0)
        met.append(verdict("Time", found["transformers forward"].times_as_fast_as(found["shot"]), at_most=3))
    extra = {sizes: in_new_process(extra_megabytes, *sizes) for sizes in ((3, 8), (3, 64), (24, 8))}
    for (layers, count), megabytes in extra.items():
        print(f"{layers:2} layers, {count:2} windows: {megabytes:4.0f} MB beyond the model and the hidden states")
    # Holding one matrix's inputs for all windows would add 176 MB here, and holding each layer's H 226 MB.
    met.append(verdict("Growth with 8 times the windows, in MB", extra[3, 64] - extra[3, 8], at_most=40))
    met.append(verdict("Growth with 8 times the depth, in MB", extra[24, 8] - extra[3, 8], at_most=40))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
