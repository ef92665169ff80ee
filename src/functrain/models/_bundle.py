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
from functrain.models._overlay import step_names
from functrain.models._protocol import Model, active_overlays
from functrain.text._templates import with_template
from functrain.text._tokenizer import NO_TEMPLATE, Tokenizer, chat_of, on_day, with_tokens
from functrain.tree import Params

if TYPE_CHECKING:
    from functrain.train import TrainState

STORED_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

AnyModel = TypeVar("AnyModel", bound=Model, default=Model, covariant=True)
Placer: TypeAlias = Callable[[Any], Any]


def placer(device: torch.device | str, shard: bool, paged: bool = False) -> Placer:
    """Return a function that puts leaves where they will stay. Loading calls it on each leaf as that is made."""
    if paged:
        return partial(page, device=device)
    return lambda leaves: parallel.shard(leaves, device) if shard else tree.map(lambda leaf: leaf.to(device), leaves)


@dataclass(frozen=True, repr=False)
class Bundle(Generic[AnyModel]):
    """`load` returns a bundle, and `save` takes one. Change a field with `dataclasses.replace`."""

    model: AnyModel
    params: Params
    config: Mapping[str, Any] = field(default_factory=dict)
    """This is the `config.json` that the model was loaded from."""
    tokenizer: Tokenizer | None = None
    masks: Masks = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    buffers: Params = field(default_factory=dict)
    stored_dtype: str = "float32"
    """The weights were stored in this type, and by default an export is too."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """An export copies these files. `load` puts the model card, the licence and the generation settings here."""
    carried: Params = field(default_factory=dict)
    """An export copies these tensors, which the model does not run, such as those of a vision tower."""
    gguf_layout: Any = None
    """A GGUF file of the model takes this layout, which is that of a file from llama.cpp's converter."""

    @property
    def decoder(self) -> Decoder:
        """This is the model, for work that only the decoder can do, such as cutting heads."""
        if not isinstance(self.model, Decoder):
            raise InputError(f"functrain's decoder does not implement this {model_type(self)}, and this needs it.")
        return self.model

    @property
    def axes(self) -> Axes:
        """These are the model's `Axes`."""
        return self.model.axes

    def __post_init__(self) -> None:
        self._fit_model_to_params()
        self._freeze_overlays_leaves()

    def _fit_model_to_params(self) -> None:
        """Replace the model by a smaller one, if blocks or experts have been removed from the params."""
        model = self.model.fitted_to(self.params) if isinstance(self.model, Model) else self.model
        if model is not self.model:
            object.__setattr__(self, "model", model)
            object.__setattr__(self, "frozen", tuple(name for name in self.frozen if name in self.params))

    def _freeze_overlays_leaves(self) -> None:
        """Update `frozen` to name the quantizers' scales and the overlays' frozen leaves that the params now hold."""
        old_scales = set(step_names(self.frozen))
        frozen = [name for name in self.frozen if name not in old_scales]
        for name, stack in active_overlays(self.model, self.params).items():
            frozen += [f"{name}.{leaf}" for overlay in stack for leaf in overlay.frozen]
        frozen += step_names(self.params)
        frozen += self.model.constants if isinstance(self.model, Model) else ()
        object.__setattr__(self, "frozen", tuple(dict.fromkeys(frozen)))

    def at(self, state: "TrainState") -> Self:
        """Return the same model with the `averaged` weights of a state, and with its masks and buffers."""
        return replace(self, params=state.averaged().params, masks=state.masks, buffers=state.buffers)

    def with_tokens(self: "Bundle", tokens: Sequence[str]) -> "Bundle":
        """Return the model with these tokens added. Their rows in the embedding and head are the old rows' mean."""
        return self._grown_to(with_tokens(tokenizer_of(self), tokens))

    def with_chat_template(self: "Bundle", template: str | None = None, *, day: date | None = None) -> "Bundle":
        """Return the model with a chat template: `chatml`, a Jinja file, another model's, or its `own`.

        Control tokens that the tokenizer lacks are added. `day` is the date that the template uses as today's date.
        """
        tokenizer = tokenizer_of(self) if template is None else with_template(tokenizer_of(self), template)
        tokenizer = on_day(tokenizer, day) if day else tokenizer
        grown = tokenizer.size > tokenizer_of(self).size
        return self._grown_to(tokenizer) if grown else replace(self, tokenizer=tokenizer)

    def _grown_to(self: "Bundle", tokenizer: Tokenizer) -> "Bundle":
        model = model_of(self)
        known = min(tokenizer_of(self).size, model.vocab)  # a tokenizer may have a token past the last row
        if model.overlaid(self.params).keys() & {"embed", "head"}:
            raise InputError("The embedding or the head has an overlay, such as a quantizer. Add the tokens before it.")
        params = dict(self.params)
        masks = dict(self.masks)
        for name in model.token_leaves:
            old = parallel.whole(params[name])
            # A vocabulary that is padded has rows to spare.
            fresh = old[:known].mean(0).expand(tokenizer.size - known, *old.shape[1:])
            params[name] = parallel.like(torch.cat([old[:known], fresh, old[tokenizer.size :]]), params[name])
            live = parallel.whole(masks.get(name))
            if isinstance(live, torch.Tensor):
                grown = torch.cat([live[:known], torch.ones_like(fresh, dtype=torch.bool), live[tokenizer.size :]])
                masks[name] = parallel.like(grown, params[name])
        if tokenizer.size > model.vocab:
            model = model.with_vocab(tokenizer.size)
        return replace(self, model=model, params=params, masks=masks, tokenizer=tokenizer)

    def to(self, device: torch.device | str, *, shard: bool = False) -> Self:
        """Return the model on `device`. With `shard`, each rank keeps only its rows of each matrix."""
        params, masks, buffers = placer(device, shard)((self.params, self.masks, self.buffers))
        return replace(self, params=params, masks=masks, buffers=buffers)

    def __repr__(self) -> str:
        return f"Bundle({model_type(self)}, {len(self.params)} leaves)"


def model_type(bundle: Bundle) -> str:
    """Return what to call the model in a message."""
    return str(bundle.config.get("model_type", type(bundle.model).__name__))


def model_of(bundle: Bundle) -> Model:
    """Return the bundle's model, for work that goes through its blocks."""
    if not isinstance(bundle.model, Model):
        raise InputError(f"This needs a `models.Model`, and not a {model_type(bundle)}. `models.wrap` makes one.")
    return bundle.model


def tokenizer_of(bundle: Bundle) -> Tokenizer:
    """Return the bundle's tokenizer, for work that cannot do without one."""
    if bundle.tokenizer is None:
        raise InputError("The model comes with no tokenizer. Name one with `tokenizer`.")
    return bundle.tokenizer


def stop_tokens(bundle: Bundle) -> list[int]:
    """Return the ids at which generation stops: the EOS of the tokenizer and the configs, and the end of a turn."""
    configs = (bundle.config, json.loads(bundle.files.get("generation_config.json", "{}")))
    named = [tokenizer_of(bundle).eos, *(config.get("eos_token_id") for config in configs), end_of_turn(bundle)]
    return list(dict.fromkeys(token for ids in named for token in listed_ids(ids) if token is not None))


def listed_ids(ids: Any) -> list[Any]:
    """Return a config's `eos_token_id` as a list. The config may hold one id, a list of ids, or None."""
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def end_of_turn(bundle: Bundle) -> int | None:
    chat = chat_of(bundle.tokenizer)
    return chat.end_of_turn if chat else None


def unlearnt_tokens(bundle: Bundle) -> tuple[int, ...]:
    """Return the chat template's control tokens that the model has not learnt.

    If the model's config does not list the end-of-turn token as an EOS, all control tokens count as not learnt.
    Otherwise only the tokens that were just added count.
    """
    chat = chat_of(bundle.tokenizer)
    if not chat or "embed.weight" not in bundle.params:
        return ()
    known = set(listed_ids(bundle.config.get("eos_token_id", tokenizer_of(bundle).eos)))
    table = parallel.whole(bundle.params["embed.weight"])

    def is_new(token: int) -> bool:
        """Tell whether the token's embedding is still the mean of the rows before it, as an added token's is."""
        before = table[:token].float()
        return bool(token and (table[token] - before.mean(0)).norm() < 0.01 * before.norm(dim=1).mean())

    unknown_end = chat.end_of_turn is not None and chat.end_of_turn not in known
    control_tokens = {*chat.own_tokens, chat.end_of_turn} - known
    with_rows = sorted(token for token in control_tokens if token is not None and token < len(table))
    return tuple(token for token in with_rows if unknown_end or is_new(token))


def chat_prompt(bundle: Bundle, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the tokens that ask the model to answer `messages`, each of which has a `role` and a `content`."""
    chat = chat_of(tokenizer_of(bundle))
    if not chat:
        raise InputError(NO_TEMPLATE)
    return chat.prompt(messages, {})
