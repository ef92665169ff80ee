"""A model with all that belongs to it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias

import torch
from typing_extensions import TypeVar

from functrain import parallel, tree
from functrain._runtime.paged import page
from functrain.axes import Axes
from functrain.errors import InputError
from functrain.masks import Masks
from functrain.models._decoder.model import Decoder
from functrain.models._module import ModuleLM
from functrain.models._overlay import step_names
from functrain.models._protocol import Model, active_overlays
from functrain.text._templates import with_template
from functrain.text._tokenizer import NO_TEMPLATE, Tokenizer, chat_of, on_day, with_tokens
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.train import TrainState

STORED_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

AnyModel = TypeVar("AnyModel", bound=Model | ModuleLM, default=Model | ModuleLM, covariant=True)
Placer: TypeAlias = Callable[[Any], Any]


def placer(device: torch.device | str, shard: bool, paged: bool = False) -> Placer:
    """Puts the leaves of a tree where they will stay. Loading calls it on each leaf as that is made."""
    if paged:
        return partial(page, device=device)
    return lambda leaves: parallel.shard(leaves, device) if shard else tree.map(lambda leaf: leaf.to(device), leaves)


@dataclass(frozen=True, repr=False)
class Bundle(Generic[AnyModel]):
    """What `load` returns and `save` takes. Change a field with `dataclasses.replace`."""

    model: AnyModel
    params: Params
    config: Mapping[str, Any] = field(default_factory=dict)
    """The source's `config.json`."""
    tokenizer: Tokenizer | None = None
    masks: Masks = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    buffers: Params = field(default_factory=dict)
    stored_dtype: str = "float32"
    """The type of the source's weights, and so of an export by default."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The files that an export carries along. `load` takes the card, the licence and the generation settings."""

    @property
    def decoder(self) -> Decoder:
        """The model, for work that needs named axes or a cache."""
        if not isinstance(self.model, Decoder):
            raise InputError(f"functrain's decoder does not implement this {model_type(self)}, and this needs it.")
        return self.model

    @property
    def axes(self) -> Axes | None:
        """The model's `Axes`, or None for a wrapped module."""
        return self.model.axes

    def __post_init__(self) -> None:
        if isinstance(model := self.model, Decoder) and (depth := model.depth(self.params)) < model.config.layers:
            object.__setattr__(self, "model", replace(model, config=replace(model.config, layers=depth)))
            object.__setattr__(self, "frozen", tuple(name for name in self.frozen if name in self.params))
        # Overlays' frozen leaves come and go with the params.
        stacks = active_overlays(self.model, self.params)
        own = [f"{name}.{leaf}" for name, stack in stacks.items() for overlay in stack for leaf in overlay.frozen]
        scales = set(step_names(self.frozen))
        kept = [name for name in self.frozen if name not in scales]
        object.__setattr__(self, "frozen", tuple(dict.fromkeys([*kept, *own, *step_names(self.params)])))

    def at(self, state: "TrainState") -> Self:
        """The same model with the weights, masks and buffers of a state. The weights are its `averaged` ones."""
        return replace(self, params=state.averaged().params, masks=state.masks, buffers=state.buffers)

    def with_tokens(self: "Bundle", tokens: Sequence[str]) -> "Bundle":
        """With these tokens added. Their rows of the embedding and the head are the mean of the old tokens' rows."""
        return self._grown_to(with_tokens(tokenizer_of(self), tokens))

    def with_chat_template(self: "Bundle", template: str | None = None, *, day: date | None = None) -> "Bundle":
        """With a chat template for all records: `chatml`, a Jinja file, another model's, or its `own`.

        Control tokens that the tokenizer lacks are added. `day` is what a template takes for today.
        """
        tokenizer = tokenizer_of(self) if template is None else with_template(tokenizer_of(self), template)
        tokenizer = on_day(tokenizer, day) if day else tokenizer
        grown = tokenizer.size > tokenizer_of(self).size
        return self._grown_to(tokenizer) if grown else replace(self, tokenizer=tokenizer)

    def _grown_to(self: "Bundle", tokenizer: Tokenizer) -> "Bundle":
        model = self.decoder
        known = min(tokenizer_of(self).size, model.vocab)  # a tokenizer may have a token past the last row
        if model.overlaid(self.params).keys() & {"embed", "head"}:
            raise InputError("The embedding or the head has an overlay, such as a quantizer. Add the tokens before it.")
        params, masks, vocab = dict(self.params), dict(self.masks), max(model.vocab, tokenizer.size)
        for name in model.axes.leaves_on("vocab"):
            old = parallel.whole(params[name])
            # A vocabulary that is padded has rows to spare.
            fresh = old[:known].mean(0).expand(tokenizer.size - known, -1)
            params[name] = parallel.like(torch.cat([old[:known], fresh, old[tokenizer.size :]]), params[name])
            if isinstance(live := parallel.whole(masks.get(name)), torch.Tensor):
                grown = torch.cat([live[:known], torch.ones_like(fresh, dtype=torch.bool), live[tokenizer.size :]])
                masks[name] = parallel.like(grown, params[name])
        model = replace(model, config=replace(model.config, vocab=vocab))
        return replace(self, model=model, params=params, masks=masks, tokenizer=tokenizer)

    def to(self, device: torch.device | str, *, shard: bool = False) -> Self:
        """With `shard`, each rank keeps only its rows of each matrix."""
        if shard and not isinstance(self.model, Decoder):
            raise InputError(f"Sharding needs functrain's decoder, which lacks {model_type(self)}.")
        params, masks, buffers = placer(device, shard)((self.params, self.masks, self.buffers))
        return replace(self, params=params, masks=masks, buffers=buffers)

    def __repr__(self) -> str:
        return f"Bundle({model_type(self)}, {len(self.params)} leaves)"


def model_type(bundle: Bundle) -> str:
    """Return what to call the model in a message."""
    return str(bundle.config.get("model_type", type(bundle.model).__name__))


def model_of(bundle: Bundle) -> Model:
    """Return the bundle's model, for work that goes through its blocks. A wrapped module does not show them."""
    if not isinstance(bundle.model, Model):
        raise InputError(
            f"functrain's decoder does not implement this {model_type(bundle)}, and this needs it or another "
            "`models.Model`."
        )
    return bundle.model


def tokenizer_of(bundle: Bundle) -> Tokenizer:
    """The bundle's tokenizer, for work that cannot do without one."""
    if bundle.tokenizer is None:
        raise InputError("The model comes with no tokenizer. Name one with `tokenizer`.")
    return bundle.tokenizer


def stop_tokens(bundle: Bundle) -> list[int]:
    """The ids at which the model stops writing: its tokenizer's, its configs', and its chat template's end of turn."""
    configs = (bundle.config, json.loads(bundle.files.get("generation_config.json", "{}")))
    named = [tokenizer_of(bundle).eos, *(config.get("eos_token_id") for config in configs), end_of_turn(bundle)]
    return list(dict.fromkeys(token for ids in named for token in listed_ids(ids) if token is not None))


def listed_ids(ids: Any) -> list[Any]:
    """A config's `eos_token_id` is one id, a list of them, or None."""
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def end_of_turn(bundle: Bundle) -> int | None:
    return chat.end_of_turn if (chat := chat_of(bundle.tokenizer)) else None


def unlearnt_tokens(bundle: Bundle) -> tuple[int, ...]:
    """The chat template's control tokens: all if the model's config does not know its end of turn, or else new ones."""
    if not (chat := chat_of(bundle.tokenizer)):
        return ()
    known = set(listed_ids(bundle.config.get("eos_token_id", tokenizer_of(bundle).eos)))
    table = parallel.whole(bundle.params["embed.weight"])

    def is_new(token: int) -> bool:
        """An added token starts as the mean of those before it."""
        before = table[:token].float()
        return bool(token and (table[token] - before.mean(0)).norm() < 0.01 * before.norm(dim=1).mean())

    unknown_end = chat.end_of_turn is not None and chat.end_of_turn not in known
    own = sorted(x for x in {*chat.own_tokens, chat.end_of_turn} - known if x is not None and x < len(table))
    return tuple(token for token in own if unknown_end or is_new(token))


def chat_prompt(bundle: Bundle, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The tokens that ask the model for its answer to `messages`, each of which has a `role` and a `content`."""
    if not (chat := chat_of(tokenizer_of(bundle))):
        raise InputError(NO_TEMPLATE)
    return chat.prompt(messages, {})
