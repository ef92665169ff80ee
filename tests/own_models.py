"""Architectures such as a user would write."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional

import functrain as ft
from functrain.models import Group
from helpers import bundle_of


class Gated(ft.models.Decoder):
    """A new matrix reads attention's input, and gates its channels."""

    new_leaves = {"blocks.{i}.o_gate.weight": "(kv_heads.{i} group.{i} head_dim) residual"}  # noqa: RUF012

    def rewired(self, branch):
        def mix(params, outputs, context):
            return branch.mix(params, outputs[:3], context).tanh() * outputs[3].sigmoid()

        if branch.kind != "attention":
            return branch
        return branch._replace(readers=(*branch.readers, f"{branch.writer}_gate"), mix=mix)


@dataclass(frozen=True)
class Shifted(ft.models.Decoder):
    """The MLP also reads the token before, through a bottleneck, and its output is squashed."""

    strength: float = 0.5
    new_leaves = {"blocks.{i}.shift": "rank residual", "temperature.weight": ""}  # noqa: RUF012
    new_sizes = {"rank": 3}  # noqa: RUF012

    def mlp(self, params, index, x):
        shift = params[f"blocks.{index}.shift"]
        previous = functional.pad(x, (0, 0, 1, -1)) @ shift.T @ shift
        return super().mlp(params, index, x + self.strength * previous).tanh() * params["temperature.weight"]


class HalvedAttention(ft.models.Decoder):
    def attention(self, params, index, x, context):
        return super().attention(params, index, x.roll(1, -1), context) / 2


class Damped(ft.models.Decoder):
    """Its `block` takes no tap."""

    def block(self, params, index, x, context):
        return (x + super().block(params, index, 2 * x, context)) / 3


class ShiftedValues(ft.models.Decoder):
    """Its readers do not share an input."""

    def mix(self, params, branch, x, context=None):
        inputs = {name: x.tanh() if name.endswith(".v") else x for name in branch.readers}
        return branch.mix(params, [self.linear(params, name, x) for name, x in inputs.items()], context)


@dataclass(frozen=True)
class GatedConv(ft.models.Model):
    """Each layer gates a causal convolution, and adds half of its output to the stream."""

    vocab: int
    depth: int = 3
    linear: ft.models.Linear = ft.models.linear
    head_name = "unembed"

    def prefix(self, index):
        return f"layer{index}/"

    @property
    def blocks(self):
        return [
            [
                Group((f"{prefix}value", f"{prefix}gate"), folds_into=f"{prefix}norm"),
                Group((f"{prefix}out",), folds_into=f"{prefix}value", writes_residual=True, residual_scale=0.5),
            ]
            for prefix in map(self.prefix, range(self.depth))
        ]

    def enter(self, params, batch):
        return params["table"][batch["inputs"]], None

    def block(self, params, index, x, context, *, tap=None):
        linear, prefix = self.tapped(tap), self.prefix(index)
        normed = functional.rms_norm(x, x.shape[-1:], params[f"{prefix}norm.weight"])
        value = linear(params, f"{prefix}value", normed)
        convolved = value + params[f"{prefix}kernel"] * functional.pad(value, (0, 0, 1, -1))
        channels = convolved * linear(params, f"{prefix}gate", normed).sigmoid()
        return x + 0.5 * linear(params, f"{prefix}out", channels, residual=x)

    def features(self, params, x):
        return functional.rms_norm(x, x.shape[-1:])


def gated_conv():
    model = GatedConv(bundle_of("llama").model.vocab)
    shapes = {"table": (model.vocab, 32), "unembed.weight": (model.vocab, 32)}
    for prefix in map(model.prefix, range(model.depth)):
        shapes |= {f"{prefix}{name}.weight": (64, 32) for name in ("value", "gate")}
        shapes |= {f"{prefix}out.weight": (32, 64), f"{prefix}kernel": (64,), f"{prefix}norm.weight": (32,)}
    draws = {name: ft.random.normal(ft.random.fold_in(ft.random.key(0), name), shapes[name]) for name in shapes}
    return ft.Bundle(model, {name: 1 + 0.2 * x if x.ndim == 1 else 0.2 * x for name, x in draws.items()})


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.register_buffer("order", torch.arange(64).flip(0) + 1000)

    def forward(self, x):
        return x + self.down(self.up(x + x.cumsum(1) / 4).relu()[..., self.order - 1000])


class Summing(nn.Module):
    """An ordinary module, with an integer buffer and a layer that never runs."""

    def __init__(self, layers=2):
        super().__init__()
        self.table, self.out, self.unused = nn.Embedding(256, 32), nn.Linear(32, 256), nn.Linear(2, 2)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.out(x)


def wrapped_module(layers=2):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return ft.models.wrap(Summing(layers), tokenizer=ft.io.load_tokenizer("bytes"))


def squared_relu(x):
    return x.relu().square()


def own(kind=ft.models.Decoder, family="llama", dtype=torch.float32, **changes):
    """A model of this class, with these changes to the family's config, and weights far from their start."""
    base = bundle_of(family)
    model = kind(replace(base.model.config, **changes))
    generator = torch.Generator().manual_seed(2)
    params = {k: (v + 0.15 * torch.randn(v.shape, generator=generator)).to(dtype) for k, v in model.init(0).items()}
    return replace(base, model=model, params=params)


OWN = {
    "config": lambda: own(post_norm=True, qk_norm=True, mlp_scale=0.7, window=5, family="qwen2"),
    "function": lambda: own(activation=squared_relu, gated=False),
    "rewired": lambda: own(Gated),
    "mlp": lambda: own(Shifted),
    "block": lambda: own(Damped),
    "model": gated_conv,
    "module": wrapped_module,
}
