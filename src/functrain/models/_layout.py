"""How a decoder is wired. The forward pass, calibration, folding, cutting and export all run from this."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from functrain import random
from functrain.models import _layers as layers
from functrain.models._attention import Spans, attend, attend_by_span
from functrain.models._cache import Cache
from functrain.models._config import Config
from functrain.random import Key
from functrain.tree import Params

Leaf = TypeVar("Leaf")


class Context(NamedTuple):
    """What all blocks of one forward pass share."""

    positions: Tensor
    rotation: tuple[Tensor, Tensor] | None
    visible: Tensor | None
    key: Key | None
    """None when dropout is off."""
    spans: Spans | None = None
    """The segments, where attention runs on each apart in place of `visible`."""
    cache: Cache | None = None
    dropout: float = 0.0

    def drop(self, site: int, x: Tensor) -> Tensor:
        """`x` after the dropout at this site of a block."""
        return x if self.key is None else random.dropout(random.fold_in(self.key, site), x, self.dropout)


class Branch(NamedTuple):
    """It adds `scale * writer(mix(readers(norm(x))))` to the residual stream x. Leaves are `NAME.weight`."""

    kind: str
    """`"attention"` or `"mlp"`."""
    norm: str
    readers: tuple[str, ...]
    mix: Callable[[Params, Sequence[Tensor], Context | None], Tensor]
    """From the readers' outputs to the writer's inputs, which are the branch's channels."""
    writer: str
    axes: tuple[str, ...]
    """The axes that make up the channels, the outermost first."""
    linear_in: str | None
    """The reader in whose outputs `mix` is linear, so that a scale on the channels can fold into it."""
    scale: float = 1.0
    parallel: bool = False
    """Whether it reads the block's input, and not the stream after the branch before it."""


class Block(NamedTuple):
    """The branches of one layer, in order."""

    prefix: str
    branches: tuple[Branch, ...]

    def leaves(self, tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """This block's part of any tree that has the parameters' names."""
        return {name: leaf for name, leaf in tree.items() if name.startswith(self.prefix)}


def lay_out(config: Config, index: int, prefix: str) -> Block:
    q, k, v, o, gate, up, down = (prefix + name for name in ("q", "k", "v", "o", "gate", "up", "down"))
    heads, mix = (f"kv_heads.{index}", f"group.{index}", "head_dim"), partial(_attend, config, prefix)
    attention = Branch("attention", prefix + "attention_norm", (q, k, v), mix, o, heads, v, config.attention_scale)
    readers, linear_in = (
        (gate, up) if config.gated else (up,),
        up if config.gated or config.activation == "relu" else None,
    )
    mlp = Branch("mlp", prefix + "mlp_norm", readers, partial(_activate, config), down, (f"mlp.{index}",), linear_in)
    return Block(prefix, (attention, mlp._replace(parallel=config.parallel)))


def _attend(config: Config, prefix: str, params: Params, outputs: Sequence[Tensor], context: Context | None) -> Tensor:
    assert context is not None
    q, k, v = (x.unflatten(-1, (-1, config.head_dim)) for x in outputs)
    if config.qk_norm:
        q = layers.head_norm(config, q, params[prefix + "q_norm.weight"])
        k = layers.head_norm(config, k, params[prefix + "k_norm.weight"])
    if context.rotation is not None:
        q, k = layers.rotate(q, *context.rotation), layers.rotate(k, *context.rotation)
    if context.cache is not None:
        k, v = context.cache.add(prefix, k, v)
    if context.spans:
        return attend_by_span(q, k, v, context.spans, config.window).flatten(-2)
    return attend(q, k, v, context.visible, None if context.key is None else partial(context.drop, 2)).flatten(-2)


def _activate(config: Config, params: Params, outputs: Sequence[Tensor], context: Context | None) -> Tensor:
    activation = layers.ACTIVATIONS[config.activation]
    return layers.gated(activation, *outputs) if config.gated else activation(*outputs)
