"""The two sides of the language-model benchmarks: the same weights, batches, AdamW and clipping, in fp32."""

import itertools
from collections.abc import Callable, Iterator

import torch

import functrain as ft

ROWS, LENGTH, LR, WEIGHT_DECAY, CLIP = 2, 512, 1e-5, 0.1, 1.0


def batches() -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(49_152, (ROWS, LENGTH + 1), generator=generator) for _ in itertools.count())


def transformers_step(
    name: str,
    pairs: Iterator[tuple[torch.Tensor, torch.Tensor]] | None = None,
    frozen_embeddings: bool = False,
    ddp: bool = False,
) -> Callable[[], float]:
    """`pairs` are inputs and targets; by default those of `batches`."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    # Eval mode turns off GPT-2's dropout, which our side does not run either.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.get_input_embeddings().requires_grad_(not frozen_embeddings)
    pairs = pairs or ((tokens[:, :-1], tokens[:, 1:].contiguous()) for tokens in batches())
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if ddp else model

    def step() -> float:
        inputs, targets = next(pairs)
        loss = model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def adamw() -> ft.Transform:
    return ft.optim.adamw(LR, weight_decay=WEIGHT_DECAY)


def through_the_loop(step: ft.train.Step, state: ft.TrainState) -> Callable[[], float]:
    data = batches()
    steps = ft.loop(step, state, lambda cursor: (ft.losses.token_batch(next(data)), None), 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]
