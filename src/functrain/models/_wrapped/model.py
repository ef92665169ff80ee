"""`ModuleLM` puts an `nn.Module` behind the protocol."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from functrain import parallel
from functrain._runtime.kernels import at_least_fp32
from functrain.axes import Axes, sizes
from functrain.errors import InputError, first_line
from functrain.models._decoder import layers
from functrain.models._decoder.cache import Cache
from functrain.models._decoder.layout import Branch
from functrain.models._head import CurvedHead, Head
from functrain.models._protocol import Group, Linear, Model, Tap
from functrain.models._stream import Rounder, Stream, Window
from functrain.models._wrapped import trials
from functrain.models._wrapped.call import Call, Context, Entering, Leaving, Stop, Tapped
from functrain.models._wrapped.groups import with_groups
from functrain.models._wrapped.made_up import cheap_linear, made_up_leaves
from functrain.models._wrapped.mlps import find_mlps
from functrain.models._wrapped.skeleton import Skeleton, Slot
from functrain.models._wrapped.stream import ModuleStream
from functrain.models._wrapped.trace import outline, traced
from functrain.models._wrapped.wiring import Arguments, Wiring, hidden_states
from functrain.random import Key
from functrain.tree import Params

_POSITIONS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


@dataclass(frozen=True, repr=False)
class ModuleLM(Model):
    """This runs a module's own code, such as that of a family in transformers. `load` and `wrap` make one.

    The leaves of its embedding, blocks and head are named as in every model: `embed.weight`, `blocks.3.` and then the
    path within the block, and `head.weight`. Every matrix is (out, in), and fused experts stack their rows.
    """

    skeleton: Skeleton
    wiring: Wiring
    example: Tensor = field(compare=False)
    """The wiring was found on this input."""
    config: Mapping[str, Any] | None = field(default=None, compare=False)
    """transformers builds the module from this `config.json`. It is None for a module of the user's own."""
    dtype: torch.dtype | None = None
    """Matmuls and attention run in this type, or in the parameters' type if this is None."""
    remat: bool = False
    """This recomputes each block in the backward pass."""
    linear: Linear = layers.linear
    """Every matmul by a matrix of a group goes through this."""
    plain_linear: Linear = layers.linear
    """The head, and the other linear layers that are in no group, go through this."""
    skipped: frozenset[int] = frozenset()
    """These blocks return their input. Calibration skips those that a cut is about to remove."""

    @classmethod
    def of(cls, module: nn.Module, example: Tensor, config: Mapping[str, Any] | None = None) -> "ModuleLM":
        """Return the model of `module`, whose parameters may be on the meta device. `config` is as in the class."""
        skeleton = Skeleton(module)
        by_slot = made_up_leaves(skeleton)
        unwired = Wiring(leaves={slot: slot for slot in by_slot})
        model = cls(skeleton, unwired, example, config, linear=cheap_linear, plain_linear=cheap_linear)
        try:
            trace = traced(model, by_slot, example)
            model = replace(model, wiring=outline(model, by_slot, trace))
        except Exception as error:
            advice = "" if config else " Give `wrap` an `example` that it takes, and from which it returns a tensor."
            raise InputError(
                f"{model} does not run on an input of shape {tuple(example.shape)} and type {example.dtype}: "
                f"{first_line(error)}.{advice}"
            ) from error

        for slot in skeleton.slots.keys() - model.wiring.leaves.keys():  # These are on the meta device.
            if skeleton.takes_tensor(slot):
                owner, _, name = slot.rpartition(".")
                setattr(skeleton.root.get_submodule(owner), name, None)
        for index, path in enumerate(model.wiring.blocks):
            skeleton.intercept(path, partial(_hand_over_block, index))
        params = {name: by_slot[slot] for slot, name in model.wiring.leaves.items()}
        return cls(skeleton, with_groups(model, params, trace), example, config)

    def __repr__(self) -> str:
        return f"ModuleLM({self.name})"

    def __str__(self) -> str:
        return self.name

    # These describe the model.

    @property
    def is_stock(self) -> bool:
        """This tells whether the module is one of transformers' own, which its `config` builds again."""
        return self.config is not None

    @property
    def name(self) -> str:
        return str(self.config["model_type"]) if self.config else type(self.skeleton.root).__name__

    @cached_property
    def identity(self) -> str:
        if self.config is None:
            settings: Any = self.skeleton.settings
        else:
            settings = {name: value for name, value in self.config.items() if name[0] != "_" and "version" not in name}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()
        return f"{self.name}({digest[:16]})"

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """This tells, for each leaf, under which key and in which layout the module's state dict has it."""
        slots: dict[str, Slot] = {}
        for path, name in self.wiring.leaves.items():
            slots.setdefault(name, self.skeleton.slots[path])
        return slots

    @cached_property
    def meta_leaves(self) -> Params:
        """These have the shapes with which the module was built, and no values. Those of floats are in fp32."""
        leaves = {}
        for name, slot in self.slots.items():
            dtype = self.skeleton.types[slot.key]
            empty = torch.empty(slot.shape, dtype=torch.float32 if dtype.is_floating_point else dtype, device="meta")
            leaves[name] = slot.to_leaf(empty).contiguous()
        return leaves

    @property
    def vocab(self) -> int:
        return self.wiring.outputs

    @property
    def blocks(self) -> Sequence[Sequence[Group]]:
        return self.wiring.groups

    def prefix(self, index: int) -> str:
        return "" if self.wiring.blocks == [""] else super().prefix(index)

    @cached_property
    def axes(self) -> Axes:
        from functrain.models._wrapped.cuts import declare_axes  # which imports this module

        return self.with_overlay_axes(declare_axes(self))

    @cached_property
    def head_name(self) -> str:
        return self.wiring.leaves.get(f"{self.wiring.head}.weight", "head.weight").removesuffix(".weight")

    @property
    def tables(self) -> Sequence[str]:
        return self.wiring.tables

    @cached_property
    def text_config(self) -> Any:
        settings: Any = getattr(self.skeleton.root, "config", None)
        return settings.get_text_config() if hasattr(settings, "get_text_config") else None

    @cached_property
    def embeddings(self) -> Sequence[str]:
        slots = [
            f"{path}.weight" for path, part in self.skeleton.root.named_modules() if isinstance(part, nn.Embedding)
        ]
        outside_of_blocks = self.wiring.slots_by_block[-1]
        return [self.wiring.leaves[slot] for slot in slots if slot in outside_of_blocks]

    @cached_property
    def token_leaves(self) -> Sequence[str]:
        owners = (*self.wiring.token_tables, self.wiring.head)
        slots = [f"{path}.{leaf}" for path in owners for leaf in ("weight", "bias")]
        return list(dict.fromkeys(self.wiring.leaves[slot] for slot in slots if slot in self.wiring.leaves))

    @property
    def routers(self) -> Sequence[str]:
        return list(self.wiring.routers.values())

    @property
    def experts_chosen(self) -> int:
        return self.wiring.experts_chosen

    @property
    def balance(self) -> float:
        return float(getattr(self.text_config, "router_aux_loss_coef", None) or 0) if self.routers else 0.0

    @property
    def pads_prompts(self) -> bool:
        return trials.can_cache(self, True) or not trials.can_cache(self, False)

    @cached_property
    def positions(self) -> int | None:
        limits = [getattr(self.text_config, name, None) for name in _POSITIONS]
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @cached_property
    def constants(self) -> Sequence[str]:
        return [name for name, slot in self.slots.items() if slot.key in self.skeleton.buffers]

    @property
    def narrowable(self) -> Sequence[str]:
        """The embedding starts the residual stream, so it keeps its type."""
        return self.in_blocks

    @cached_property
    def _has_plain_head(self) -> bool:
        wiring = self.wiring
        return wiring.logit_scale is not None and not wiring.logit_cap and f"{wiring.head}.bias" not in wiring.leaves

    @cached_property
    def routed(self) -> dict[str, Branch]:
        """This has the branch of each matrix of fused experts."""
        branches = {}
        for path, experts in self.skeleton.experts.items():
            if f"{experts.reader}.weight" in self.wiring.leaves:
                reader, writer = (self.wiring.leaves[f"{each}.weight"].removesuffix(".weight") for each in experts[:2])
                mix = partial(_activated, experts.activate)
                branches[reader] = branches[writer] = Branch("mlp", "", (reader,), mix, writer, (), None, router=path)
        return branches

    @cached_property
    def last_matrices(self) -> set[str]:
        """Each of these gives the output of one of the wiring's parts."""
        return {part.matrix for part in self.wiring.parts.values()}

    def branch_of(self, name: str) -> Branch | None:
        return find_mlps(self).branches.get(name) or self.routed.get(name)

    def stored_widths(self, params: Params) -> list[int]:
        """A config cannot give each MLP a width of its own, so `save` pads them."""
        from functrain.models._wrapped.settings import for_widths  # which imports this module

        widths = super().stored_widths(params)
        if not self.is_stock:
            return widths
        _, padded = for_widths(self, sizes(self.axes, params))
        columns = [self.axes.dims[f"{names[0]}.weight"][1][0] for names in self.matrices]
        return [padded.get(axis, width) for axis, width in zip(columns, widths, strict=True)]

    @property
    def block_period(self) -> int:
        """A cut can choose where to remove blocks only in runs of so many, since their kinds must keep a pattern."""
        from functrain.models._wrapped.depth import period  # which imports this module

        return period(self) if self.is_stock else 1

    def fitted_to(self, params: Params) -> "ModuleLM":
        from functrain.models._wrapped.cuts import fitted_to  # which imports this module

        return fitted_to(self, params) if self.is_stock else self

    def group_of(self, name: str) -> Group:
        return self.wiring.group_by_matrix.get(name) or super().group_of(name)

    def gathered(self, params: Params, index: int) -> Params:
        """This also gathers the leaves that the block shares with another one, which go by that one's prefix."""
        names = {self.wiring.leaves[slot] for slot in self.wiring.slots_by_block[index]}
        shared = {name: params[name] for name in sorted(names) if not name.startswith(self.prefix(index))}
        whole: Params = parallel.whole(shared)
        return super().gathered(params, index) | whole

    def placed_like(self, params: Params) -> Tensor:
        return params[self._first_matrix]

    @cached_property
    def _first_matrix(self) -> str:
        return max(self.slots, key=lambda name: len(self.slots[name].shape) > 1 and name not in self.constants)

    # These convert between leaves and the module's own tensors.

    def leaves_from(self, state_dict: Mapping[str, Tensor]) -> Params:
        """Return those leaves that a `state_dict` has, or any dict with its keys and shapes. They may be views."""
        leaves = {}
        for path, name in self.wiring.leaves.items():
            slot = self.skeleton.slots[path]
            if slot.key in state_dict and name not in leaves:
                leaves[name] = slot.to_leaf(state_dict[slot.key])
        return leaves

    def state_dict(self, params: Params) -> Params:
        """Return `params` under the module's keys and in its layout, as views. A tied leaf appears once."""
        return {slot.key: slot.to_stock(params[name]) for name, slot in self.slots.items() if name in params}

    def made_up(self) -> tuple["ModuleLM", Params]:
        """Return a model and params on which trials run in a moment, whatever the size of this one."""
        by_slot = made_up_leaves(self.skeleton)
        model = replace(self, dtype=None, remat=False, linear=cheap_linear, plain_linear=cheap_linear)
        model = replace(model, skipped=frozenset())
        return model, {name: by_slot[slot] for slot, name in self.wiring.leaves.items()}

    # These run it.

    def apply(self, params: Params, tokens: Tensor, *, key: Key | None = None) -> Tensor:
        """Return the module's output, which for a language model is its logits. With a `key`, dropout is on."""
        output: Tensor = hidden_states(Call(self.fitted_to(params), params, key).module(tokens))
        return output

    def head_factor(self, params: Params) -> Head:
        if self.wiring.logit_scale is None:
            return None
        weight = self.overlays.computed(params, self.head_name)
        if self._has_plain_head:
            return weight
        bias = self.wiring.leaves.get(f"{self.wiring.head}.bias")
        whole_bias = parallel.whole(params[bias]) if bias else None
        return CurvedHead(weight, whole_bias, self.wiring.logit_scale, self.wiring.logit_cap)

    def logit_factors(
        self, params: Params, tokens: Tensor, key: Key | None, select: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Head]:
        return self.with_routes(params, tokens, key, select, None)

    def with_routes(
        self, params: Params, tokens: Tensor, key: Key | None, select: Callable[[Tensor], Tensor], routes: Params | None
    ) -> tuple[Tensor, Head]:
        """Return `logit_factors`, and put each router's probabilities into `routes`, as (batch, time, experts)."""
        if torch.is_grad_enabled():
            self.require_gradients()
        has_factors = self.wiring.logit_scale is not None
        before_head = _stop if has_factors else lambda x: select(x.flatten(0, 1))[None]
        call = Call(self.fitted_to(params), params, key, before_head)
        call.router_logits = None if routes is None else {}
        output = hidden_states(call.module(tokens)).flatten(0, 1)
        if routes is not None:
            for name, logits in (call.router_logits or {}).items():
                routes[name] = at_least_fp32(logits).softmax(-1).view(*tokens.shape, -1)
            call.router_logits = None
        if has_factors:
            return self._scaled(select(output)), self.head_factor(params)
        return (output if self.wiring.head else select(output)), None

    def with_vocab(self, size: int) -> Self:
        from functrain.models._wrapped.stock import stock_model, with_text_settings  # which imports this module

        if self.config is None:
            return super().with_vocab(size)
        # Gemma 4 has a second table, with a size of its own.
        names = [name for name, value in vars(self.text_config).items() if "vocab_size" in name and value == self.vocab]
        grown = stock_model(with_text_settings(self.config, dict.fromkeys(names, size)))
        if any(grown.slots[name].shape[0] != size for name in self.token_leaves):
            raise InputError(f"No tokens can be added to {self}, since its config does not say how many it has.")
        return replace(self, skeleton=grown.skeleton, wiring=grown.wiring, config=grown.config)

    def require_gradients(self) -> None:
        if trials.has_own_backward_pass(self):
            raise InputError(f"{self} runs its blocks with a backward pass of its own, so it cannot be trained here.")

    def require_calibration(self) -> None:
        if not self.in_blocks:
            raise InputError(f"{self} has no linear layer that runs once on each input, so nothing can be calibrated.")
        if obstacle := trials.replay_obstacle(self):
            raise InputError(f"{self} cannot be calibrated a block at a time: {obstacle}.")

    def enter(self, params: Params, batch: Mapping[str, Tensor]) -> tuple[Tensor, Context]:
        entered: tuple[Tensor, Context] = Entering(self, params).module(batch["inputs"])
        return entered

    def block(self, params: Params, index: int, x: Tensor, context: Context, *, tap: Tap | None = None) -> Tensor:
        call = Tapped(self, params, x, tap) if tap else Call(self, params)
        return context.take(index, call.block_alone(index, context.arguments(index, x)))

    def features(self, params: Params, x: Tensor) -> Tensor:
        if self.wiring.head is None:
            raise InputError(f"{self} does not end in a linear layer that could be its head.")
        return self._scaled(self._after_blocks(params, x, _stop))

    def head(self, params: Params, x: Tensor) -> Tensor:
        return self._after_blocks(params, x, lambda features: features)

    def stream(self, params: Params, windows: Sequence[Window], rounded: Rounder) -> Stream:
        self.require_calibration()
        return ModuleStream(self, params, windows, rounded)

    def extend(self, params: Params, tokens: Tensor, cache: Cache) -> Tensor:
        if trials.can_cache(self, cache.padded):
            return self.extend_cached(params, tokens, cache)
        return super().extend(params, tokens, cache)

    def extend_cached(self, params: Params, tokens: Tensor, cache: Cache) -> Tensor:
        """Do what `extend` does, with transformers' own cache."""
        time = tokens.shape[1]
        settings: dict[str, Any] = {"use_cache": True} | cache.states
        if cache.padded:
            is_real = torch.arange(cache.length + time, device=tokens.device) >= cache.padding[:, None]
            settings |= {"attention_mask": is_real.long(), "position_ids": cache.positions(time).clamp(min=0)}
        output = Call(self.fitted_to(params), params, None, lambda x: x[:, -1:]).module(tokens, **settings)
        cache.states = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        cache.length += time
        logits: Tensor = output.logits[:, -1]
        return at_least_fp32(logits)

    def _after_blocks(self, params: Params, x: Tensor, before_head: Callable[[Tensor], Tensor]) -> Tensor:
        if self.wiring.blocks == [""]:
            return x
        dummy = self.example[:1]
        rows = x
        if dummy.is_floating_point():
            dummy = dummy.to(x.dtype)
        elif x.ndim <= 3:  # Each token becomes a sequence, so that the module makes no large mask.
            rows = x.reshape(-1, 1, x.shape[-1])
            dummy = dummy[:, :1].expand(len(rows), 1).contiguous()
        output: Tensor = hidden_states(Leaving(self, params, rows, before_head).module(dummy.to(x.device)))
        has_same_rows = output.shape[:-1].numel() == x.shape[:-1].numel()
        return output.reshape(*x.shape[:-1], -1) if has_same_rows else output

    def _scaled(self, features: Tensor) -> Tensor:
        features = features.to(self.dtype or features.dtype)
        scale = self.wiring.logit_scale if self._has_plain_head else None
        return features if scale is None or scale == 1 else features * scale


def _stop(features: Tensor) -> Tensor:
    raise Stop(features)


def _activated(activate: Callable[[Tensor], Tensor], params: Params, outputs: Sequence[Tensor], context: Any) -> Tensor:
    return activate(outputs[0])


def _hand_over_block(index: int, call: Call, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call.block(index, forward, Arguments(args, kwargs))
