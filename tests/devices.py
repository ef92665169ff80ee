"""A step that uses most of the library, to run on each kind of device."""

import torch

import functrain as ft
from helpers import batch, bundle_of

OPTIMIZERS = {
    "adamw": ft.optim.adamw(ft.schedules.cosine(0.01, 10, warmup=2), eps=1e-4, weight_decay=0.1),
    "scaled sgdm": ft.optim.random_scale(ft.optim.sgdm(0.1, weight_decay=0.1)),
    "muon": ft.optim.partition(ft.optim.block_matrices, ft.optim.muon(0.02, dtype=torch.float32), ft.optim.sgd(0.1)),
    "scaled adamw": ft.optim.random_scale(ft.optim.adamw(0.01, eps=1e-4, weight_decay=0.1)),
    "schedule-free": ft.optim.schedule_free_adamw(0.01, eps=1e-4, weight_decay=0.1),
    "averaged adam": ft.optim.average(ft.optim.adam(0.01, eps=1e-4, weight_decay=0.1)),
    "whole tree": ft.optim.chain(ft.optim.clip_by_norm(1.0), ft.optim.sgd(0.1)),
}


def stepped(optimizer, device):
    """Three steps of a masked student on padded rows, the second of them not finite."""
    base = bundle_of("llama")
    objective = ft.losses.distillation(base.model, base.model, ft.tree.map(lambda x: x.to(device) / 2, base.params))
    probes = {"ema": ft.probes.grad_ema(), "diagnostics": ft.probes.diagnostics()}
    step = ft.make_step(objective, OPTIMIZERS[optimizer], clip=1.0, axes=base.axes, probes=probes, micro_batch_size=2)
    state = step.init(base.params, masks=ft.sparse.prune_smallest(base.params, {}, 0.5))
    state = ft.tree.map(lambda leaf: leaf.to(device), ft.prune.cut(base.axes, state, [("mlp.0", 3), ("residual", 1)]))
    for number in range(3):
        rows = batch(number)
        rows["weights"][::2, 5:], rows["weights"][0, 0] = 0, torch.nan if number == 1 else 1
        state, _ = step(state, rows, donate=True)
    return state
