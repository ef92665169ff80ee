"""What passes, overlays, evaluation and checkpoints ask of a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from functrain import parallel
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.models._decoder import experts, layers
from functrain.models._decoder.cache import Cache, History
from functrain.models._head import Head, logits_of
from functrain.models._overlay import Overlays, Stack, patterns_of
from functrain.models._stream import Rounder, Stream, Window
from functrain.random import Key
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.models._decoder.layout import Branch, Context

Leaf = TypeVar("Leaf")
SomeModel = TypeVar("SomeModel", bound="Model")
Linear: TypeAlias = Callable[[Params, str, Tensor], Tensor]


class LanguageModel(Protocol):
    """This is all that losses and evaluation need. A `Model` has it."""

    @property
    def vocab(self) -> int: ...
    @property
    def positions(self) -> int | None: ...
    @property
    def axes(self) -> Axes | None: ...
    def apply(self, params: Params, tokens: Tensor, /, *, key: Key | None = None) -> Tensor: ...


class Group(NamedTuple):
    """A group is the matrices of a block that read the same input. Each has a leaf `NAME.weight` of (out, in)."""

    matrices: tuple[str, ...]
    folds_into: str | None = None
    """This names the norm or matrix of the block that can absorb per-channel scales of the group's input.

    The input must be linear in each output of that norm or matrix.
    """
    writes_residual: bool = False
    """If true, the group is one matrix whose output is added to the residual stream.

    Refitting that matrix can then correct the error that the residual stream has accumulated.
    """
    residual_scale: float | None = 1.0
    """The output is multiplied by this before it joins the residual stream.

    It is None if a nonlinear step, such as a norm, comes between the matrix and the residual stream.
    """
    channel_axes: tuple[str, ...] = ()
    """For attention's output, these axes are (KV groups, heads in a group, channels of a head)."""


class Tap(Protocol):
    """A tap is a callback to which a block passes the input `x` of the matrix `name`, as (batch, time, channels).

    For a matrix that writes the residual stream, the block also passes the `residual` to which the output is added.
    """

    def __call__(self, name: str, x: Tensor, residual: Tensor | None = None) -> None: ...


class Model:
    """A model is a chain of blocks between an embedding and a head. It holds no tensors.

    Subclass it as a frozen dataclass with the field `linear: Linear = functrain.models.linear`, and multiply by each
    matrix of a block through `self.linear`, which is how overlays reach it. Give it `vocab`, `blocks`, `enter`, `block`
    and `features`. All other members have defaults.
    """

    if TYPE_CHECKING:  # At run time, a property here would keep a subclass from declaring a field of that name.

        @property
        def vocab(self) -> int: ...
        @property
        def blocks(self) -> Sequence[Sequence[Group]]: ...

    def enter(self, params: Params, batch: Mapping[str, Tensor]) -> tuple[Tensor, Any]:
        """Return the hidden states of `batch["inputs"]`, and a context with all else that the blocks need."""
        raise NotImplementedError(f"{type(self).__name__} needs an `enter`.")

    def block(self, params: Params, index: int, x: Tensor, context: Any, *, tap: Tap | None = None) -> Tensor:
        """Return the hidden states after one block, and call `tap` with the input of each group's first matrix.

        Calibration runs a block several times on the same `x` and `context`, so each run must give the same.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `block`.")

    def features(self, params: Params, x: Tensor) -> Tensor:
        """Return what the head multiplies, from the hidden states after the last block."""
        raise NotImplementedError(f"{type(self).__name__} needs a `features`.")

    # These describe the model. A subclass replaces those whose default is wrong for it.

    def prefix(self, index: int) -> str:
        """Return the start of the names of all leaves of one block, and of no others."""
        return f"blocks.{index}."

    @property
    def axes(self) -> Axes:
        """These are the axes of as many leaves as are known. Pass them through `with_overlay_axes`."""
        return Axes({})

    @property
    def head_name(self) -> str:
        """This matrix turns the features into logits."""
        return "head"

    @property
    def tables(self) -> Sequence[str]:
        """These tables, such as `embed` and `head`, can have overlays. The model reads them by `overlays.computed`."""
        return ()

    @property
    def positions(self) -> int | None:
        """This is the maximum length of a sequence, or None if there is no limit."""
        return None

    @property
    def norm_eps(self) -> float:
        """This is added to the mean square of a token's hidden state before dividing by it."""
        return 1e-6

    @property
    def packs_records(self) -> bool:
        """This tells whether `enter` reads a batch's `segments` and `positions`, to keep records in one row apart."""
        return False

    @property
    def pads_prompts(self) -> bool:
        """This tells whether `extend` is as fast on padded prompts. If not, a batch has prompts of one length."""
        return True

    @property
    def narrowable(self) -> Sequence[str]:
        """The model computes the same if these matrices and tables are held in 16 bits."""
        return ()

    @property
    def constants(self) -> Sequence[str]:
        """These leaves are stored with the weights and never trained, as a module's buffers are."""
        return ()

    @property
    def embeddings(self) -> Sequence[str]:
        """Tokens and positions are looked up in those of these leaves that the model has. Tuning freezes them."""
        return ("embed.weight", "positions.weight")

    @property
    def token_leaves(self) -> Sequence[str]:
        """These leaves have a row for each token of the vocabulary."""
        return self.axes.leaves_on("vocab")

    @property
    def routers(self) -> Sequence[str]:
        """These are the routers of the MoE layers. They are no part of `matrices`, and stay in full precision."""
        return ()

    @property
    def experts_chosen(self) -> int:
        """A router sends each token to so many experts."""
        return 0

    @property
    def balance(self) -> float:
        """The model was trained with this weight on the load-balancing loss."""
        return 0.0

    @property
    def fuses_matrices(self) -> bool:
        """This tells whether the model's files store several matrices as one, which then has one whole-tensor scale."""
        return False

    @property
    def linear(self) -> Linear:
        """Every matmul in a block goes through this."""
        return layers.linear

    @property
    def identity(self) -> str:
        """This text identifies the model's settings, so that a run cannot resume with another model's checkpoint.

        It must distinguish two models that have the same weights.
        """
        settings: dict[str, Any] = (
            {field.name: getattr(self, field.name) for field in fields(self)} if is_dataclass(self) else {}
        )
        printable = {name: value for name, value in settings.items() if name != "linear" and not callable(value)}
        return f"{type(self).__name__}({printable})"

    def stored_widths(self, params: Params) -> list[int]:
        """Return the number of inputs that each group has in the model's files."""
        return [params[f"{names[0]}.weight"].shape[1] for names in self.matrices]

    def placed_like(self, params: Params) -> Tensor:
        """Return a weight that shows where the model is held: on which device, and whether sharded or paged."""
        return params[f"{self.in_blocks[0]}.weight"]

    def cached_numbers(self, params: Params) -> int:
        """Return about how many numbers generation keeps for each token. It guesses from the width of the blocks."""
        widths = [params[f"{groups[0].matrices[0]}.weight"].shape[1] for groups in self.blocks if groups]
        return max(1, sum(widths))

    def branch_of(self, name: str) -> "Branch | None":
        """Return the branch with this matrix, if it is known. Cuts and experts need it."""
        return None

    def fitted_to(self, params: Params) -> "Model":
        """Return the model that describes `params`, if a cut has removed blocks or experts from them."""
        return self

    def with_vocab(self, size: int) -> Self:
        """Return the same model for `token_leaves` of `size` rows."""
        raise InputError(f"No tokens can be added to a {type(self).__name__}.")

    def require_gradients(self) -> None:
        """Raise if no gradient can reach this model's blocks. It reads no weights."""

    def require_calibration(self) -> None:
        """Raise if passes cannot go through this model a block at a time. It reads no weights."""

    def stream(self, params: Params, windows: Sequence[Window], rounded: Rounder) -> Stream:
        """Return the hidden states that calibration moves through the model. The default runs whole blocks."""
        return Stream(self, params, windows, rounded)

    # The rest follows from the members above.

    def apply(self, params: Params, tokens: Tensor, *, key: Key | None = None) -> Tensor:
        """Return the logits, as (batch, time, vocab). A model that draws from `key` replaces this."""
        x, context = self.enter(params, {"inputs": tokens})
        for index in range(len(self.blocks)):
            x = self.block(params, index, x, context)
        return self.head(params, x)

    def head(self, params: Params, x: Tensor) -> Tensor:
        """Return the logits of the last hidden states, in their type."""
        features, weight = self.head_inputs(params, x)
        return layers.linear({"head.weight": weight}, "head", features).to(x.dtype)

    def head_inputs(self, params: Params, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the head's weight, for losses that avoid holding all logits at once."""
        head = self.overlays.computed(params, self.head_name)
        return self.features(params, x), head

    def head_factor(self, params: Params) -> Head:
        """Return what turns the `features` into logits, or None if only `head` can tell."""
        return self.overlays.computed(params, self.head_name) if type(self).head is Model.head else None

    def logit_factors(
        self, params: Params, tokens: Tensor, key: Key | None, select: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Head]:
        """Return `(features, head)`, whose product is the logits of the rows that `select` keeps of all `tokens`.

        If the head is None, the features are those logits. `key` is as in `apply`.
        """
        return select(self.apply(params, tokens, key=key).flatten(0, 1)), None

    def extend(self, params: Params, tokens: Tensor, cache: Cache) -> Tensor:
        """Return the logits of the token after those in the `cache` and `tokens`, which are added to the cache.

        By default the cache holds only the tokens, and the model runs on all of them again.
        """
        history = cache.states.setdefault("history", History(len(tokens), tokens))
        history.tokens = torch.cat([history.tokens, tokens], 1)
        cache.length += tokens.shape[1]
        # The padding moves to the end of each row, where no real token sees it.
        places = (torch.arange(cache.length, device=tokens.device) + cache.padding[:, None]) % cache.length
        last = cache.length * torch.arange(1, len(tokens) + 1, device=tokens.device) - 1 - cache.padding
        features, head = self.logit_factors(params, history.tokens.gather(1, places), None, lambda rows: rows[last])
        return logits_of(features, head)

    def mix(self, params: Params, branch: "Branch", x: Tensor, context: "Context | None" = None) -> Tensor:
        """Return the writer's input (the branch's channels), given the readers' input `x`.

        In a MoE layer, `params` must be the leaves of one expert, as `experts` returns them.
        """
        return branch.mix(params, [self.linear(params, name, x) for name in branch.readers], context)

    def expert_count(self, params: Params, branch: "Branch") -> int:
        """Return the number of experts in a MoE layer. Each has as many rows in the writer as a reader has columns."""
        return len(params[f"{branch.writer}.weight"]) // params[f"{branch.readers[0]}.weight"].shape[1]

    def experts(self, params: Params, branch: "Branch") -> list[Params]:
        """Return the leaves of each expert, under the names and in the shapes of a dense MLP's."""
        return experts.apart(self.overlays, branch.matrices, params, self.expert_count(params, branch))

    def gated_sum(self, params: Params, branch: "Branch", x: Tensor, gates: Tensor) -> Tensor:
        """Return the sum of the experts' outputs for (tokens, width) `x`, each times its column of `gates`."""
        leaves = self.experts(params, branch)

        def expert(number: int, x: Tensor) -> Tensor:
            return self.linear(leaves[number], branch.writer, self.mix(leaves[number], branch, x))

        return experts.mixed(expert, gates, x)

    def tapped(self, tap: Tap | None) -> Callable[..., Tensor]:
        """Return `linear` as a function of `(params, name, x, residual=None)` that first shows its inputs to `tap`."""

        def linear(params: Params, name: str, x: Tensor, residual: Tensor | None = None) -> Tensor:
            if tap:
                tap(name, x, residual)
            return self.linear(params, name, x)

        return linear

    @cached_property
    def matrices(self) -> list[tuple[str, ...]]:
        """These are the names of each group's matrices, in the model's order."""
        return [group.matrices for groups in self.blocks for group in groups]

    @cached_property
    def in_blocks(self) -> list[str]:
        """These are the names in `matrices`, as one list."""
        return [name for names in self.matrices for name in names]

    @cached_property
    def overlayable(self) -> list[str]:
        """These matrices can have overlays: those of the blocks, and the tables."""
        return [*self.in_blocks, *self.tables]

    def group_of(self, name: str) -> Group:
        """Return the group of a matrix. A table is a group by itself."""
        for groups in self.blocks:
            for group in groups:
                if name in group.matrices:
                    return group
        if name not in self.tables:
            raise InputError(f"The model has no matrix {name}.")
        return Group((name,))

    def block_leaves(self, tree: Mapping[str, Leaf], index: int) -> dict[str, Leaf]:
        """Return one block's part of any tree that has the parameters' names."""
        return starting_with(self.prefix(index), tree)

    def gathered(self, params: Params, index: int) -> Params:
        """Return the parameters with all rows of one block at hand, if they are sharded or paged."""
        whole: Params = parallel.whole(self.block_leaves(params, index))
        return params | whole

    @property
    def overlays(self) -> Overlays:
        """This is the model's `linear` if that is an `Overlays`, and otherwise an empty `Overlays`."""
        return self.linear if isinstance(self.linear, Overlays) else Overlays()

    def overlaid(self, params: Params) -> dict[str, Stack]:
        """Return the overlays that are on, by matrix."""
        stacks = {}
        for name in self.overlayable:
            if active := self.overlays.active(params, name):
                stacks[name] = tuple(overlay for overlay, _ in active)
        return stacks

    def plain_leaves(self, params: Params) -> list[str]:
        """Return the names of the leaves that the model has without any overlay."""
        of_overlays = {
            f"{name}.{leaf}" for name in self.overlayable for overlay in self.overlays.of(name) for leaf in overlay.axes
        }
        return [name for name in params if name not in of_overlays]

    def with_overlay_axes(self, plain: Axes) -> Axes:
        """Return the axes `plain`, extended with the axes of the overlays' leaves.

        Quantizers' scales get no axes, since pruning would break their groups.
        """
        patterns = dict(plain.patterns)
        for name in self.overlayable:
            for overlay in self.overlays.of(name):
                if not overlay.quantizes and f"{name}.weight" in plain.dims:
                    patterns |= patterns_of(name, overlay, plain.dims[f"{name}.weight"])
        return replace(plain, patterns=patterns)

    def with_linear(self, linear: Linear) -> Self:
        """Return the same model with another `linear`."""
        if linear is self.linear:
            return self
        if "linear" not in getattr(self, "__dataclass_fields__", ()):
            raise InputError(f"Overlays need {type(self).__name__} to be a dataclass with a field `linear`.")
        return replace(self, linear=linear)  # type: ignore[type-var]


def starting_with(prefix: str, tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
    return {name: leaf for name, leaf in tree.items() if name.startswith(prefix)}


def renumbered(model: Model, removed: Collection[int], tree: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Return a tree that has the parameters' names without the `removed` blocks. The later ones move up."""
    prefixes = [model.prefix(index) for index in range(len(model.blocks))]
    staying = [prefix for index, prefix in enumerate(prefixes) if index not in removed]
    new_prefix_of = dict(zip(staying, prefixes, strict=False))
    result = {}
    for name, value in tree.items():
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        if prefix is None:
            result[name] = value
        elif prefix in new_prefix_of:
            result[new_prefix_of[prefix] + name.removeprefix(prefix)] = value
    return result


def active_overlays(model: LanguageModel, params: Params) -> dict[str, Stack]:
    """Return `model.overlaid(params)`. Any other language model than a `Model` has no overlays."""
    return model.overlaid(params) if isinstance(model, Model) else {}
