"""Each side of each job of speed.py: the same weights and tokens, in fp32 on a CPU and with bf16 matmuls on a GPU."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

import functrain as ft

LR = 1e-5
WEIGHT_DECAY = 0.1
CLIP = 1.0

_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "SmolLM2-135M": _LLAMA | dict(zip(_SIZES.split(), (49152, 576, 1536, 30, 9, 3), strict=True)),
    "Llama-3.2-1B": _LLAMA | dict(zip(_SIZES.split(), (128256, 2048, 8192, 16, 32, 8), strict=True)),
}
"""For fresh weights, where there is no Hub."""

Side = Callable[[], float]
Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Work:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    rows: int = 2
    length: int = 512
    device: str = "cpu"
    remat: bool = False
    bfloat16: bool = False

    def tokens(self, vocab: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return (torch.randint(vocab, (self.rows, self.length + 1), generator=generator) for _ in itertools.count())

    def pairs(self, vocab: int) -> Pairs:
        return ((tokens[:, :-1], tokens[:, 1:].contiguous()) for tokens in self.tokens(vocab))

    @property
    def dtype(self) -> torch.dtype | None:
        return torch.bfloat16 if self.bfloat16 or self.device.startswith("cuda") else None

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(torch.device(self.device).type, self.dtype) if self.dtype else nullcontext()


def their_model(work: Work) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    disable_progress_bar()
    set_verbosity_error()
    # Eval mode turns off GPT-2's dropout, which our side does not run either.
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32, attn_implementation="sdpa").eval()
    if work.remat:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for part in model.modules():  # a layer recomputes only in training mode
            part.training = type(part).__mro__[1].__name__ == "GradientCheckpointingLayer"
    return model.to(work.device)


def training(work: Work, model: Any, pairs: Pairs, after_clipping: Callable[[], object] = lambda: None) -> Side:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, fused=True)

    def step() -> float:
        loss = their_loss(work, model, *next(pairs))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        after_clipping()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def their_loss(work: Work, model: Any, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    inputs = inputs.to(work.device)
    targets = targets.to(work.device)
    with work.autocast():
        return model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss


def their_step(work: Work, compile: bool = False) -> Side:
    model = their_model(work)
    return training(work, torch.compile(model) if compile else model, work.pairs(model.config.vocab_size))


def their_eval(work: Work) -> Side:
    model = their_model(work)
    pairs = work.pairs(model.config.vocab_size)
    return torch.inference_mode(lambda: their_loss(work, model, *next(pairs)).item())


def their_generation(work: Work) -> Side:
    model = their_model(work)
    tokens = work.tokens(model.config.vocab_size)
    count = work.length // 2

    def answer() -> float:
        prompts = next(tokens)[:, :count].to(work.device)
        settings = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "eos_token_id": None}
        with work.autocast():
            return int(model.generate(prompts, max_new_tokens=count, **settings)[:, count:].sum())

    return answer


def our_model(work: Work, compile: bool = False, shard: bool = False) -> ft.Bundle:
    base = ft.load(work.model, device=work.device, shard=shard)
    return replace(base, model=replace(base.decoder, dtype=work.dtype, remat=work.remat, compile=compile))


def adamw() -> ft.Transform:
    return ft.optim.adamw(LR, weight_decay=WEIGHT_DECAY)


def through_the_loop(work: Work, vocab: int, step: ft.train.Step, state: ft.TrainState) -> Side:
    tokens = work.tokens(vocab)
    steps = ft.loop(step, state, lambda cursor: (ft.losses.token_batch(next(tokens)), None), 10**9, donate=True)
    return lambda: next(steps).metrics["loss"]


def our_step(work: Work, compile: bool = False, shard: bool = False) -> Side:
    base = our_model(work, compile, shard)
    step = ft.make_step(ft.losses.next_token(base.model), adamw(), clip=CLIP)
    return through_the_loop(work, base.model.vocab, step, step.init(base.params))


def our_eval(work: Work) -> Side:
    base = our_model(work)
    batches = map(ft.losses.token_batch, work.tokens(base.model.vocab))
    return lambda: ft.evaluate.perplexity(base.model, base.params, [next(batches)])["loss"]


def our_generation(work: Work) -> Side:
    base = our_model(work)
    tokens = work.tokens(base.model.vocab)
    count = work.length // 2
    return lambda: sum(
        map(sum, ft.evaluate.generate(base.decoder, base.params, next(tokens)[:, :count].tolist(), count))
    )
