"""Three methods that replace the gradient: SAM, per-example clipping with noise, and a line search."""

import torch

import functrain as ft
from functrain import tree


def sam(radius):
    """Sharpness-aware minimization (Foret et al., 2021): the gradient at the worst point nearby."""

    def gradient(view):
        uphill = radius / tree.norm(view.grads).clamp(min=1e-12)
        return view.grad_at(tree.axpy(uphill, view.grads, view.params))

    return gradient


def clipped_and_noised(limit, noise):
    """The gradient of DP-SGD (Abadi et al., 2016). Privacy also needs secret noise and an accountant."""

    def gradient(view):
        total = tree.scale(noise * limit, tree.normal_like(ft.random.fold_in(view.key, "noise"), view.params))
        rows = 0
        for grads, _ in view.grads_by_piece(1):
            total = tree.axpy(limit / tree.norm(grads).clamp(min=limit), grads, total)
            rows = rows + 1
        return tree.scale(1 / rows, total)

    return gradient


def line_search(sizes, slope=0.1):
    """The gradient times the largest of `sizes` that meets Armijo's condition, or 0. Use it with SGD at a rate of 1."""

    def gradient(view):
        best = torch.zeros_like(view.loss)
        steepness = tree.inner(view.grads, view.grads)
        for size in sorted(sizes):
            loss = view.loss_at(tree.axpy(-size, view.grads, view.params))
            best = torch.where(loss <= view.loss - slope * size * steepness, size, best)
        return tree.scale(best, view.grads)

    return gradient


if __name__ == "__main__":
    base = ft.load("tiny-llama")
    data = ft.data.prepare("builtin:python", base.tokenizer, length=32, batch_size=4)
    methods = {
        "SAM": (sam(0.05), ft.optim.adamw(1e-2)),
        "clipped, with noise": (clipped_and_noised(1.0, 0.01), ft.optim.adamw(1e-2)),
        "line search": (line_search([0.03, 0.1, 0.3, 1.0, 3.0]), ft.optim.sgd(1.0, beta=0.0)),
    }
    losses = {}
    for name, (gradient, optimizer) in methods.items():
        step = ft.make_step(ft.losses.next_token(base.model), optimizer, gradient=gradient)
        losses[name] = [now.metrics["loss"] for now in ft.loop(step, step.init(base.params), data.source, 20)]
        print(f"{name:<22}{losses[name][0]:.2f} to {losses[name][-1]:.2f}")
