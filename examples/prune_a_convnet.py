"""Halfway through training, a convolutional network loses the three quarters of its channels that matter least."""

import timeit

import torch
from torch import nn

import functrain as ft

torch.manual_seed(0)
labels = torch.randint(4, (1024,))
waves = torch.arange(16.0) * torch.tensor([0.5, 1.0, 1.5, 2.5])[:, None]
images = (waves[labels] + 7 * torch.rand(1024, 1)).sin()[:, None, None] + torch.randn(1024, 1, 16, 16)  # stripes
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images[:768], labels[:768]), 32, shuffle=True)

layers = [layer for n in (1, 48) for layer in (nn.Conv2d(n, 48, 3, bias=False), nn.BatchNorm2d(48), nn.ReLU())]
net = ft.from_module(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 4)))
norms = {f"{n}.{leaf}": f"channels.{n}" for n in (1, 4) for leaf in ("weight", "bias", "running_mean", "running_var")}
weights = {"0.weight": "channels.1 _ _ _", "3.weight": "channels.4 channels.1 _ _", "8.weight": "_ channels.4"}
axes = ft.axes.Axes(weights | norms)


def objective(params, batch, key):
    logits, buffers = net.model.apply_with_buffers(params, batch[0], key=key)
    return nn.functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits), ft.Aux(buffers=buffers)


def prune(state):
    if state.step != 40:
        return state
    scores = ft.prune.attribution(axes, "channels", state.params, state.probes["ema"])
    return ft.prune.slice_dead(axes, ft.prune.cut(axes, state, ft.prune.lowest(scores, 72, scope="layer")))


step = ft.make_step(objective, ft.optim.adamw(1e-2), axes=axes, probes={"ema": ft.probes.grad_ema(0.9)})
start = step.init(net.params, buffers=net.buffers)
end = ft.fit(step, start, loader, steps=80, out="runs/convnet", edit=prune, bundle=net).state
for state in (start, end):
    module = net.model.to_module(state.params | state.buffers).requires_grad_(False)
    right = module(images[768:]).argmax(1) == labels[768:]
    seconds = timeit.timeit(lambda m=module: m(images), number=2)
    print(f"{ft.tree.size(state.params):6,} parameters, {right.float().mean():4.0%} right, {seconds / 2:.3f} s a pass")
