"""Architectures such as a user would write."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

import functrain as ft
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
}
