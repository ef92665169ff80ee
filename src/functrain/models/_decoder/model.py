"""One decoder computes every built-in family."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from functrain import autodiff, axes, parallel, random
from functrain._runtime import compat
from functrain._runtime.derivative_order import first_order_active
from functrain._runtime.device import sent
from functrain._runtime.paged import Paged, is_paged
from functrain.autodiff._remat import lean_remat, reserve_gradients
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.models._decoder import experts, layers, subclasses
from functrain.models._decoder.activations import activation_identity
from functrain.models._decoder.attention import spans_of, visibility
from functrain.models._decoder.cache import Cache
from functrain.models._decoder.checks import require_field, require_finite
from functrain.models._decoder.config import Config, Rotary, declare_axes, fresh_sizes
from functrain.models._decoder.layout import Block, Branch, Context, lay_out
from functrain.models._decoder.stream import BranchStream
from functrain.models._decoder.tapped_stream import TappedLinear, TappedStream, require_chained_blocks
from functrain.models._overlay import Overlays
from functrain.models._protocol import Group, Linear, Model, Tap
from functrain.models._stream import Rounder, Stream, Window
from functrain.random import Key
from functrain.tree import Params


@dataclass(frozen=True)
class Decoder(Model):
    """A decoder is a config and how to run it, and holds no tensors. Change a setting with `dataclasses.replace`."""

    config: Config
    dtype: torch.dtype | None = None
    """Matmuls and attention run in this type, or in the parameters' type if this is None.

    Norms and the residual stream keep their own type.
    """
    dropout: float = 0.0
    """This rate applies to embeddings, attention weights and branches, and only if `apply` is given a key."""
    remat: bool = False
    """This recomputes each block in the backward pass."""
    compile: bool = False
    """This compiles one block for all layers. `linear` then gets one block's leaves, without `blocks.N.`."""
    linear: Linear = layers.linear
    """Every matmul in a block goes through this."""

    new_leaves: ClassVar[Mapping[str, str]] = {}
    """A subclass names its further leaves here, with their axes, as in `{"blocks.{i}.gain": "mlp.{i}"}`.

    `init` then gives them fresh values, and cuts follow their axes. `{i}` stands for the number of each block.
    """
    new_sizes: ClassVar[Mapping[str, int]] = {}
    """This gives the size of each kind of axis that only the `new_leaves` have, as in `{"rank": 8}`."""

    def __post_init__(self) -> None:
        require_field(self, "config", isinstance(self.config, Config), "a Config. `decoder` takes a Hugging Face one")
        is_float = self.dtype is None or (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point)
        require_field(self, "dtype", is_float, "None, or a floating-point type such as torch.bfloat16")
        require_finite(self, "dropout")
        require_field(self, "dropout", 0 <= self.dropout <= 1, "from 0 to 1")

    @cached_property
    def axes(self) -> Axes:
        """These are the axes of every leaf except the quantizers' scales, since pruning would break their groups."""
        return self.with_overlay_axes(self._plain_axes)

    @cached_property
    def fresh_sizes(self) -> dict[str, int]:
        """These are the sizes of the axes before any pruning."""
        return subclasses.with_new_sizes(fresh_sizes(self.config), self._plain_axes, self.new_sizes)

    @cached_property
    def _plain_axes(self) -> Axes:
        return subclasses.with_new_leaves(declare_axes(self.config), self.config, self.new_leaves)

    @cached_property
    def layout(self) -> tuple[Block, ...]:
        """This says how the blocks are wired."""
        blocks = []
        for index in range(self.config.layers):
            prefix, usual = lay_out(self.config, index, f"blocks.{index}.")
            branches = [subclasses.checked_rewiring(branch, self.rewired(branch), self._plain_axes) for branch in usual]
            blocks.append(Block(prefix, tuple(branches)))
        return tuple(blocks)

    def rewired(self, branch: Branch) -> Branch:
        """Return the branch to use in place of the usual `branch`. A subclass may give it more readers and a new `mix`.

        Passes, overlays and cuts treat a new reader as they treat the others. Declare its weight in `new_leaves`.
        """
        return branch

    @cached_property
    def blocks(self) -> tuple[tuple[Group, ...], ...]:
        """Each branch gives two groups: the matrices that read the residual stream, and the one that writes to it."""
        groups_of = operator.attrgetter("groups") if self._follows_layout else subclasses.cautious_groups
        return tuple(tuple(group for branch in block.branches for group in groups_of(branch)) for block in self.layout)

    @property
    def _follows_layout(self) -> bool:
        return not self.overrides(*subclasses.BLOCK_METHODS, *subclasses.CHAIN_METHODS)

    @cached_property
    def routers(self) -> list[str]:
        """These are the routers of the MoE layers. They are no part of `matrices`, and stay in full precision."""
        return [branch.router for block in self.layout for branch in block.branches if branch.router]

    @property
    def experts_chosen(self) -> int:
        return self.config.mixture.chosen if self.config.mixture else 0

    @property
    def balance(self) -> float:
        return self.config.mixture.balance if self.config.mixture else 0.0

    @property
    def tables(self) -> tuple[str, ...]:
        return ("embed",) if self.config.tied else ("embed", "head")

    @property
    def head_name(self) -> str:
        return self.config.head_name

    @property
    def norm_eps(self) -> float:
        return self.config.eps

    @property
    def packs_records(self) -> bool:
        """A subclass's code may mix tokens outside of attention, so it gets neither packed rows nor the KV cache.

        If it does not, it can set this to True.
        """
        return self._follows_layout and not self.overrides("rewired", "layout", "embed")

    @property
    def narrowable(self) -> Sequence[str]:
        """Matrices can be held in 16 bits only if the norms have weights, which set the residual stream's type.

        Without norm weights, the residual stream takes the embedding's type.
        """
        return self.overlayable if self.config.gains else ()

    @property
    def fuses_matrices(self) -> bool:
        from functrain.models._decoder.families import FAMILIES  # which imports this module, as the next does
        from functrain.models._decoder.weights import stored_tensors

        return self.config.family in FAMILIES and any(len(stored.parts) > 1 for stored in stored_tensors(self))

    @property
    def identity(self) -> str:
        text = str(self.config)
        if callable(self.config.activation):  # Its own text has an address, which differs between processes.
            text = text.replace(repr(self.config.activation), activation_identity(self.config.activation))
        if not self.replaced_members:
            return text
        settings = {name: getattr(value, "__name__", value) for name, value in self.new_fields.items()}
        return f"{type(self).__name__}({text}, {settings})"

    @property
    def new_fields(self) -> dict[str, Any]:
        """These are the values of the dataclass fields that a subclass has added."""
        inherited = {field.name for field in fields(Decoder)}
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in inherited}

    @property
    def replaced_members(self) -> list[str]:
        """These are the methods and other members that a subclass has replaced."""
        settings = {field.name for field in fields(Decoder)}
        members = [name for name in {**vars(Decoder), **vars(Model)} if not name.startswith("__")]
        return self.overrides(*(name for name in members if name not in settings))

    @property
    def vocab(self) -> int:
        return self.config.vocab

    @property
    def positions(self) -> int:
        return self.config.positions

    def stored_widths(self, params: Params) -> list[int]:
        """Return each group's number of inputs after `save` has padded all layers to one width.

        A Hugging Face config cannot give layers different widths.
        """
        from functrain.models._decoder.export import hf_sized_config  # which imports this module

        if self.replaced_members:  # functrain's own folder has no padding.
            return super().stored_widths(params)
        size_of = fresh_sizes(hf_sized_config(self.config, axes.sizes(self.axes, params)))
        return [axes.shape(self.axes, f"{names[0]}.weight", size_of)[1] for names in self.matrices]

    def placed_like(self, params: Params) -> Tensor:
        return params["embed.weight"]

    def fitted_to(self, params: Params) -> Self:
        depth = self.depth(params)
        return replace(self, config=replace(self.config, layers=depth)) if depth < self.config.layers else self

    def with_vocab(self, size: int) -> Self:
        return replace(self, config=replace(self.config, vocab=size))

    def cached_numbers(self, params: Params) -> int:
        return 2 * self.config.layers * self.config.kv_heads * self.config.head_dim

    def plain_leaves(self, params: Params) -> list[str]:
        return list(self._plain_axes.patterns)

    def branch_of(self, name: str) -> Branch:
        """Return the branch that has the matrix `name`.

        For the embedding or the head, this is a placeholder of the kind `"head"`, with that matrix as its only reader.
        A matrix that a subclass has added to `blocks` alone gets one of the kind `"other"`.
        """
        for block in self.layout:
            for branch in block.branches:
                if name in branch.matrices:
                    return branch
        kind, norm = ("head", "final_norm") if name in self.tables else ("other", "")
        return Branch(kind, norm, (name,), lambda params, outputs, context: outputs[0], "", (), None)

    def require_calibration(self) -> None:
        replaced = self.overrides("mix", "experts", "gated_sum")
        if replaced and self.routers:
            raise InputError(
                f"Calibration runs each expert by itself, so it cannot follow the {replaced[0]} of "
                f"{type(self).__name__}. Make that change in `rewired`, `attention` or `mlp`."
            )

    def stream(self, params: Params, windows: Sequence[Window], rounded: Rounder) -> Stream:
        self.require_calibration()
        if self._follows_layout and not self.overrides("blocks"):
            return BranchStream(self, params, windows, rounded)
        if self.overrides(*subclasses.CHAIN_METHODS):
            require_chained_blocks(self, params, windows[0].batch["inputs"][:1])
        return TappedStream(self, params, windows, rounded)

    def init(self, key: Key | int, place: Callable[[Tensor], Tensor] = lambda leaf: leaf) -> Params:
        """Return fresh fp32 weights, drawn from `key` by `fresh`, and each passed through `place`."""
        root = random.key(key)
        shapes = {name: axes.shape(self._plain_axes, name, self.fresh_sizes) for name in self._plain_axes.patterns}
        return {name: place(self.fresh(name, shape, root)) for name, shape in shapes.items()}

    def fresh(self, name: str, shape: tuple[int, ...], key: Key) -> Tensor:
        """Return the first value of the leaf `name`, of this `shape`. All leaves get the same `key`.

        A matrix is normal. A vector or a scalar is 1 if its name ends in `.weight`, as a norm's does, and otherwise 0.
        """
        config = self.config
        if len(shape) < 2:
            return torch.full(shape, float(name.endswith(".weight")), device=key.device)
        matrix = name.removesuffix(".weight")
        smaller = config.depth_scaled_init and matrix == self.branch_of(matrix).writer
        std = config.init_std / math.sqrt(2 * config.layers) if smaller else config.init_std
        return std * random.normal(random.fold_in(key, name), shape)

    def apply(
        self,
        params: Params,
        tokens: Tensor,
        *,
        key: Key | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Return the logits, as (batch, time, vocab). Tokens of different `segments` do not see each other."""
        return self.head(params, self.hidden(params, tokens, key=key, positions=positions, segments=segments))

    def hidden(
        self,
        params: Params,
        tokens: Tensor,
        *,
        key: Key | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
    ) -> Tensor:
        """Return the residual stream after the last block."""
        context = self.context(params, tokens, key=key, positions=positions, segments=segments)
        return self.through_blocks(params, tokens, context)[0]

    def through_blocks(self, params: Params, tokens: Tensor, context: Context) -> tuple[Tensor, Params]:
        """Return the last residual stream and, if `context.routing`, each router's probabilities for the tokens."""
        if self._recomputes_leanly(params):
            reserve_gradients([leaf for block in self.layout for leaf in block.leaves(params).values()])
        x = self.embed(params, tokens, context)
        width = x.shape[-1]
        routes: Params = {}
        for index in range(self.depth(params)):
            x = self.block(params, index, x, context)
            router = self.layout[index].branches[-1].router
            # The block has appended the router's probabilities to the stream as extra channels.
            if context.routing and router:
                stream = x[..., :width].contiguous()
                routes[router] = x[..., width:]
                x = stream
        return x, routes

    def context(
        self,
        params: Params,
        tokens: Tensor,
        *,
        key: Key | None = None,
        positions: Tensor | None = None,
        segments: Tensor | None = None,
        past: int = 0,
        reach: int = 0,
    ) -> Context:
        """Return what all blocks of one forward pass share.

        `past` is the number of cached tokens before `tokens`, and `segments` covers the cached tokens too. `reach` is
        the length that the sequence may grow to, by which LongRoPE chooses its factors.
        """
        config = self.config
        time = tokens.shape[-1]
        length = past + time
        key = key if self.dropout else None
        if positions is None:
            if config.rotary is None and length > config.positions:
                raise InputError(f"This model has {config.positions} positions, and was given {length} tokens.")
            positions = torch.arange(past, length, device=tokens.device)
        places = sent(positions, tokens.device)
        dtype = self.dtype or _stream_type(params)
        can_attend_by_span = not past and key is None and not self.compile

        def of_kind(window: int | None, rotary: Rotary | None) -> Context:
            rotation = layers.rotation(rotary, config.head_dim, places, dtype, reach) if rotary else None
            if can_attend_by_span and segments is not None:
                like_queries = tokens.new_empty(0, config.head_dim, dtype=dtype)
                if spans := spans_of(segments, window, like_queries):
                    return Context(places, rotation, None, key, spans)
            fits_window = not window or length <= window
            if (not past or time == 1) and segments is None and fits_window:  # plain causal attention needs no mask
                return Context(places, rotation, None, key, dropout=self.dropout)
            segments_on_device = None if segments is None else sent(segments, tokens.device)
            visible = visibility(time, length, window, segments_on_device, tokens.device)
            return Context(places, rotation, visible, key, dropout=self.dropout)

        first, *others = (of_kind(window, rotary) for window, rotary in config.attention_kinds)
        return first._replace(others=tuple(others))

    def context_of(self, params: Params, batch: Mapping[str, Tensor]) -> Context:
        """Return the context of a batch, in which records may share a row."""
        layout: dict[str, Any] = {name: batch[name] for name in ("positions", "segments") if name in batch}
        return self.context(params, batch["inputs"], **layout)

    def enter(self, params: Params, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        context = self.context_of(params, batch)
        return self.embed(params, batch["inputs"], context), context

    def embed(self, params: Params, tokens: Tensor, context: Context) -> Tensor:
        x = layers.embedding(self.overlays.computed(params, "embed"), tokens).to(_stream_type(params))
        if self.config.embed_factor != 1:
            x = x * self.config.embed_factor
        if self.config.rotary is None:
            places = context.positions + self.config.position_offset
            x = x + layers.embedding(parallel.whole(params["positions.weight"]), places)
        return context.drop(-1, x)

    def block(self, params: Params, index: int, x: Tensor, context: Context, *, tap: Tap | None = None) -> Tensor:
        """Return the residual stream after one block. With a `tap`, it has no dropout and is never compiled."""
        if tap:
            return self._tapped_block(self.gathered(params, index), index, x, context, tap)
        block = self.layout[index]
        if context.key is not None:
            context = context._replace(key=random.fold_in(context.key, index), dropout=self.dropout)

        def run(params: Params, x: Tensor, context: Context) -> Tensor:
            params = self.gathered(params, index)
            if not self.compile or context.cache or autodiff.transforms_active() or block.branches[-1].router:
                return self._block(params, index, x, context)
            # A subclass's methods may read any leaf by its full name.
            if type(self) is not Decoder:
                return _compiled_block()(self, params, index, x, context)
            leaves = {name.removeprefix(block.prefix): leaf for name, leaf in block.leaves(params).items()}
            return _compiled_block()(self._apart[index], leaves, 0, x, context)

        if self._recomputes_leanly(params):
            return lean_remat(lambda inputs: run(inputs[0], inputs[1], context), (block.leaves(params), x))
        # A sharded or paged block is always recomputed. If autograd saved each gathered block for the backward pass, it
        # would hold the whole model.
        if (self.remat or self._is_elsewhere(params, index)) and not context.cache:
            return autodiff.remat(run)(params, x, context)
        return run(params, x, context)

    def attention(self, params: Params, index: int, x: Tensor, context: Context) -> Tensor:
        """Return what a block's attention adds to the residual stream."""
        return self.added(self.gathered(params, index), self.layout[index].branches[0], x, context)

    def mlp(self, params: Params, index: int, x: Tensor) -> Tensor:
        """Return what a block's MLP adds to the residual stream."""
        return self.added(self.gathered(params, index), self.layout[index].branches[1], x, None)

    def added(self, params: Params, branch: Branch, x: Tensor, context: Context | None) -> Tensor:
        """Return what a branch adds to the residual stream."""
        if branch.router:
            return self._finished(params, branch, self.mixture(params, branch, self.normed(params, branch.norm, x)))
        return self.write(params, branch, self.channels(params, branch, x, context))

    def normed(self, params: Params, norm: str, x: Tensor) -> Tensor:
        """Return the residual stream after the named norm, in the compute type. A branch's readers get this."""
        normed = layers.norm(self.config, params, norm, x) if norm else x.view_as(x)
        return normed.to(self.dtype or x.dtype)

    def channels(self, params: Params, branch: Branch, x: Tensor, context: Context | None) -> Tensor:
        """Return the input of a dense branch's writer, from the residual stream."""
        return self.mix(params, branch, self.normed(params, branch.norm, x), context)

    def write(self, params: Params, branch: Branch, channels: Tensor) -> Tensor:
        """Return what a dense branch adds to the residual stream, from its channels."""
        return self._finished(params, branch, self.linear(params, branch.writer, channels))

    def gates(self, params: Params, branch: Branch, x: Tensor) -> Tensor:
        """Return each expert's gate for each token of `x`. The gate is zero unless the router chose that expert."""
        assert self.config.mixture
        return experts.gates(self.config.mixture, experts.probabilities(params[f"{branch.router}.weight"], x))

    def mixture(self, params: Params, branch: Branch, x: Tensor) -> Tensor:
        """Return the gated sum of the experts' outputs, from the readers' input."""
        if isinstance(self.linear, TappedLinear):
            self.linear.tap(branch.readers[0], x)
        rows = x.flatten(0, -2)
        return self.gated_sum(params, branch, rows, self.gates(params, branch, rows)).view(x.shape)

    def features(self, params: Params, x: Tensor) -> Tensor:
        """Return what the head multiplies."""
        x = self.normed(params, "final_norm", x)
        return x if self.config.logit_scale == 1 else x * self.config.logit_scale

    def extend(self, params: Params, tokens: Tensor, cache: Cache) -> Tensor:
        """Return the logits of the token after the cached ones and `tokens`, which are written into the cache."""
        if not self.packs_records:
            return super().extend(params, tokens, cache)
        time = tokens.shape[1]
        layout: dict[str, Any] = {}
        if cache.padded:
            real = torch.arange(cache.length + time, device=tokens.device) >= cache.padding[:, None]
            layout = {"positions": cache.positions(time).clamp(min=0), "segments": real.long()}
        if self.config.rotary and self.config.rotary.long:  # a subclass's `context` may take no `reach`
            layout["reach"] = cache.capacity
        context = self.context(params, tokens, past=cache.length, **layout)
        x, _ = self.through_blocks(params, tokens, context._replace(cache=cache))
        cache.length += time
        return self.head(params, x[:, -1])

    def depth(self, params: Params) -> int:
        """Return how many blocks the params have. Like their widths, that may be less than the config says."""
        for index in reversed(range(len(self.layout))):
            if f"{self.layout[index].branches[0].writer}.weight" in params:
                return index + 1
        return len(self.layout)

    def gathered(self, params: Params, index: int) -> Params:
        """Return the parameters with all rows of one block at hand, if they are sharded or paged."""
        if not self._is_elsewhere(params, index):
            return params
        whole: Params = parallel.whole(self.layout[index].leaves(params))
        return params | whole

    def overrides(self, *methods: str) -> list[str]:
        """Return those of these methods that a subclass has replaced."""
        return [name for name in methods if getattr(type(self), name) is not getattr(Decoder, name)]

    def _is_elsewhere(self, params: Params, index: int = 0) -> bool:
        """Tell whether a block is sharded or paged."""
        block = self.layout[index]
        if parallel.is_sharded(params[f"{block.branches[0].writer}.weight"]):
            return True
        return bool(Paged.alive and is_paged(block.leaves(params)))

    def _recomputes_leanly(self, params: Params) -> bool:
        if not self.remat or self.compile or self._is_elsewhere(params):
            return False
        # Another `linear`, or a subclass, may read more than one block's leaves.
        is_plain = self.linear is layers.linear and type(self) is Decoder
        return is_plain and first_order_active() and params["embed.weight"].is_cpu

    def _block(self, params: Params, index: int, x: Tensor, context: Context) -> Tensor:
        entered = x
        for site, branch in enumerate(self.layout[index].branches):
            read = entered if branch.parallel else x
            if branch.kind == "mlp":
                added = self.mlp(params, index, read)
            else:
                added = self.attention(params, index, read, context)
            x = x + context.drop(site, added)
        if context.routing and branch.router:
            # The router's probabilities are appended as extra channels, so that the block still returns one tensor.
            # Every kind of recomputation supports that.
            normed = self.normed(params, branch.norm, read)
            probabilities = experts.probabilities(params[f"{branch.router}.weight"], normed)
            return torch.cat([x, probabilities.to(x.dtype)], -1)
        return x

    def _tapped_block(self, params: Params, index: int, x: Tensor, context: Context, tap: Tap) -> Tensor:
        entered = x
        for branch in self.layout[index].branches:
            normed = self.normed(params, branch.norm, entered if branch.parallel else x)
            tap(branch.readers[0], normed)
            # Each expert's writer has its own input, so the writer is not passed to `tap`.
            if branch.router:
                x = x + self._finished(params, branch, self.mixture(params, branch, normed))
            else:
                channels = self.mix(params, branch, normed, context)
                tap(branch.writer, channels, x)
                x = x + self.write(params, branch, channels)
        return x

    def _finished(self, params: Params, branch: Branch, output: Tensor) -> Tensor:
        if branch.post_norm:
            output = output.to(params[f"{branch.post_norm}.weight"].dtype)
            output = layers.norm(self.config, params, branch.post_norm, output)
        return output if branch.scale == 1 else output * branch.scale

    @cached_property
    def _apart(self) -> list["Decoder"]:
        """Return a one-block model for each block, whose leaf names lack the `blocks.N.` prefix.

        Blocks of the same kind then look identical to the compiler, and share one compiled graph.
        """
        models = []
        for index, block in enumerate(self.layout):
            linear = self.linear.within(block.prefix) if isinstance(self.linear, Overlays) else self.linear
            model = replace(self, linear=linear)
            vars(model)["layout"] = (lay_out(self.config, index, ""),)  # this fills in the cached property
            models.append(model)
        return models


def as_decoder(model: object, purpose: str) -> Decoder:
    """Return the model if it is the decoder, which alone has cuts, experts, a KV cache and exports."""
    if not isinstance(model, Decoder):
        raise InputError(f"{purpose} needs functrain's decoder, and this model is a {type(model).__name__}.")
    return model


def _stream_type(params: Params) -> torch.dtype:
    """Return the type of the norm weights, since a frozen embedding may be kept in 16 bits."""
    return params.get("final_norm.weight", params["embed.weight"]).dtype


@cache
def _compiled_block() -> Callable[..., Tensor]:
    def block(model: Decoder, params: Params, index: int, x: Tensor, context: Context) -> Tensor:
        # The number and size of the heads are marked static. If they are dynamic, the compiler does not vectorize the
        # copies around attention.
        operator.index(model.config.head_dim)
        attention = model.layout[index].branches[0]
        for name in attention.readers:
            compat.mark_static(params[f"{name}.weight"], 0)
        compat.mark_static(params[f"{attention.writer}.weight"], 1)
        for of_kind in (context, *context.others):
            for table in of_kind.rotation or ():
                compat.mark_static(table, -1)
        return model._block(params, index, x, context)

    # The other shapes are dynamic, since pruning changes widths all the time. With one graph for any width, a resumed
    # run also uses the same kernels as the original run. Each number of heads needs its own graphs, so the recompile
    # limit is raised: past that limit the compiler would fall back to eager mode.
    compiled: Callable[..., Tensor] = compat.with_recompile_limit(torch.compile(block, dynamic=True), 256)
    return compiled
