"""A new optimizer: AdEMAMix (Pagliardini et al., 2024), which adds a slow average of the gradient to Adam's."""

from typing import NamedTuple

import torch

import functrain as ft


class Averages(NamedTuple):
    fast: dict
    slow: dict
    squares: dict


def ademamix(lr, b1=0.9, b2=0.999, b3=0.9999, alpha=5.0, eps=1e-8):
    def init(params):
        return Averages(*(ft.tree.zeros_like(params) for _ in range(3)))

    def update(grads, state, params, *, step, key):
        fast = ft.tree.lerp(state.fast, grads, 1 - b1)
        slow = ft.tree.lerp(state.slow, grads, 1 - b3)
        squares = ft.tree.lerp(state.squares, ft.tree.mul(grads, grads), 1 - b2)
        first = 1 - b1 ** step.double()
        second = 1 - b2 ** step.double()
        mixed = ft.tree.axpy(1 / first, fast, ft.tree.scale(alpha, slow))
        direction = ft.tree.map(lambda m, v: m / (torch.sqrt(v / second) + eps), mixed, squares)
        return direction, Averages(fast, slow, squares)

    return ft.optim.chain(ft.Transform(init, update, "ademamix", leafwise=True), ft.optim.scale_by_lr(lr))


if __name__ == "__main__":
    base = ft.load("tiny-llama")
    data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=8)
    step = ft.make_step(ft.losses.next_token(base.model), ademamix(3e-3), clip=1.0)
    result = ft.fit(step, step.init(base.params), data.source, steps=30, out="runs/ademamix", bundle=base)
