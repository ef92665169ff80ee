"""The limit on a step's speed: its matmuls alone, each shape on the fastest kernel at hand, with operands in cache."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

import functrain as ft
from speed_sides import Side, Work

_HEAD_TILE = 2048


def matmuls(work: Work) -> Side:
    shapes = ft.load(work.model, weights="meta")
    tokens = work.rows * work.length
    config = shapes.decoder.config
    ones = partial(torch.ones, device=work.device, dtype=work.dtype or torch.float32)
    stacked = ([shapes.params[f"{name}.weight"].shape for name in names] for names in shapes.decoder.matrices)
    counts = Counter((sum(rows for rows, _ in group), group[0][1]) for group in stacked)
    vocab, width = shapes.params["embed.weight"].shape
    tiles = max(1, round(vocab / _HEAD_TILE)) if work.device == "cpu" else 1
    counts[vocab // tiles, width] += tiles

    products: list[tuple[Callable[[], object], int]] = []
    for (outputs, inputs), count in counts.items():
        x = ones(tokens, inputs)
        weight = ones(outputs, inputs)
        slope = ones(tokens, outputs)
        products += [(_fastest(a, b), count) for a, b in ((x, weight.T), (slope, weight), (slope.T, x))]
    # Attention has two products forward and four backward, of which a causal mask needs half.
    queries, keys = (ones(work.rows * config.heads, n, config.head_dim) for n in (work.length, work.length // 2))
    scores = queries @ keys.mT
    products += [(partial(torch.bmm, queries, keys.mT, out=scores), 2 * config.layers)]
    products += [(partial(torch.bmm, scores, keys, out=queries.clone()), 4 * config.layers)]

    def step() -> float:
        for product, count in products:
            for _ in range(count):
                product()
        return float(queries[0, 0, 0])  # waits for a GPU

    return step


def _fastest(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    kernels = [partial(torch.mm, a, b, out=a @ b)]
    if a.is_cpu and torch.backends.mkldnn.is_available():
        kernels += [partial(torch.ops.mkldnn._linear_pointwise, a.contiguous(), b.T, None, "none", [], "")]

    def seconds(kernel: Callable[[], object]) -> float:
        start = time.perf_counter()
        kernel()
        return time.perf_counter() - start

    return min(kernels, key=lambda kernel: min(seconds(kernel) for _ in range(5)))
