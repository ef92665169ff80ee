"""The layout says how a decoder is wired. The forward pass, calibration, cuts and export all follow it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from functrain import random
from functrain.models._decoder import layers
from functrain.models._decoder.activations import ACTIVATIONS
from functrain.models._decoder.attention import Spans, attend, attend_by_span
from functrain.models._decoder.cache import Cache
from functrain.models._decoder.config import Config
from functrain.models._protocol import Group
from functrain.random import Key
from functrain.tree import Params

Leaf = TypeVar("Leaf")


class Context(NamedTuple):
    """All blocks of one forward pass share a context."""

    positions: Tensor
    rotation: tuple[Tensor, Tensor] | None
    visible: Tensor | None
    key: Key | None
    """It is None when dropout is off."""
    spans: Spans | None = None
    """With these, attention runs on each segment apart, and needs no `visible`."""
    cache: Cache | None = None
    dropout: float = 0.0
    others: tuple["Context", ...] = ()
    """Each further kind of attention (a window and a RoPE) has a context here, with its rotation, mask and spans.

    The fields above describe the first layer's kind.
    """
    routing: bool = False
    """With this, a block with experts returns its router's probabilities too, as further channels of the stream."""

    def drop(self, site: int, x: Tensor) -> Tensor:
        """Return `x` after dropout. `site` numbers the dropouts within a block, so that each gets its own key."""
        return x if self.key is None else random.dropout(random.fold_in(self.key, site), x, self.dropout)


class Branch(NamedTuple):
    """A branch is the attention or the MLP of a block. Its readers and its writer are the names of matrices.

    It adds `scale * post_norm(writer(mix(readers(norm(x)))))` to the residual stream x. Each name has a leaf
    `NAME.weight` in the params.

    A norm whose name is empty is left out. With a `router`, each matrix stacks the rows of all experts.
    """

    kind: str
    """It is `"attention"` or `"mlp"`."""
    norm: str
    readers: tuple[str, ...]
    mix: Callable[[Params, Sequence[Tensor], Context | None], Tensor]
    """This turns the readers' outputs into the writer's inputs, which are the branch's channels."""
    writer: str
    axes: tuple[str, ...]
    """These axes make up the channels, the outermost first."""
    linear_in: str | None
    """`mix` is linear in the outputs of this reader, so a scale on the channels can fold into it."""
    scale: float = 1.0
    parallel: bool = False
    """A parallel branch reads the block's input, and not the stream after the branch before it."""
    post_norm: str = ""
    router: str = ""

    @property
    def matrices(self) -> tuple[str, ...]:
        """These are the readers, and then the writer."""
        return (*self.readers, self.writer)

    @property
    def groups(self) -> tuple[Group, Group]:
        """The readers make one group, and the writer another."""
        readers = Group(self.readers, folds_into=self.norm or None)
        writer = Group(
            (self.writer,),
            folds_into=self.linear_in,
            writes_residual=True,
            residual_scale=None if self.post_norm else self.scale,
            channel_axes=self.axes if self.kind == "attention" else (),
        )
        return readers, writer


class Block(NamedTuple):
    """A block has the branches of one layer, in order."""

    prefix: str
    branches: tuple[Branch, ...]

    def leaves(self, tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """Return this block's part of any tree that has the parameters' names."""
        return {name: leaf for name, leaf in tree.items() if name.startswith(self.prefix)}


def lay_out(config: Config, index: int, prefix: str) -> Block:
    layer = config.layer(index)
    kind = config.attention_kinds.index((layer.window, layer.rotary))
    attention = Branch(
        kind="attention",
        norm=f"{prefix}attention_norm" if config.pre_norm else "",
        readers=(f"{prefix}q", f"{prefix}k", f"{prefix}v"),
        mix=partial(_attend, config, prefix, kind, layer.window),
        writer=f"{prefix}o",
        axes=(f"kv_heads.{index}", f"group.{index}", "head_dim"),
        linear_in=f"{prefix}v",
        scale=config.attention_scale,
        post_norm=f"{prefix}attention_post_norm" if config.post_norm else "",
    )
    mlp = Branch(
        kind="mlp",
        norm=f"{prefix}mlp_norm" if config.pre_norm else "",
        readers=(f"{prefix}gate", f"{prefix}up") if config.gated else (f"{prefix}up",),
        mix=partial(_activate, config),
        writer=f"{prefix}down",
        axes=(f"mlp.{index}",),
        linear_in=f"{prefix}up" if config.gated or config.activation == "relu" else None,
        scale=config.mlp_scale,
        parallel=config.parallel,
        post_norm=f"{prefix}mlp_post_norm" if config.post_norm else "",
        router=f"{prefix}router" if layer.routed else "",
    )
    return Block(prefix, (attention, mlp))


def _attend(
    config: Config,
    prefix: str,
    kind: int,
    window: int | None,
    params: Params,
    outputs: Sequence[Tensor],
    context: Context | None,
) -> Tensor:
    assert context is not None
    of_kind = context.others[kind - 1] if kind else context
    q, k, v = (x.unflatten(-1, (-1, config.head_dim)) for x in outputs)
    if config.qk_norm:
        q = layers.head_norm(config, q, params[prefix + "q_norm.weight"])
        k = layers.head_norm(config, k, params[prefix + "k_norm.weight"])
    if config.score_scale is not None:
        q = q * (config.score_scale * config.head_dim**0.5)
    if of_kind.rotation is not None:
        q = layers.rotate(q, *of_kind.rotation)
        k = layers.rotate(k, *of_kind.rotation)
    if context.cache is not None:
        k, v = context.cache.add(prefix, k, v)
    if of_kind.spans:
        return attend_by_span(q, k, v, of_kind.spans, window).flatten(-2)
    drop = None if context.key is None else partial(context.drop, 2)
    return attend(q, k, v, of_kind.visible, drop).flatten(-2)


def _activate(config: Config, params: Params, outputs: Sequence[Tensor], context: Context | None) -> Tensor:
    activation = ACTIVATIONS[config.activation] if isinstance(config.activation, str) else config.activation
    return layers.gated(activation, *outputs) if config.gated else activation(*outputs)
