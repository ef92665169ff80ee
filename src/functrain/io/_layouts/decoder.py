"""The layout of the decoder's folders comes from its family's table."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from functrain import axes
from functrain.axes import kind_of
from functrain.io._layouts.base import Reader, Writer
from functrain.io._layouts.carried import is_of_other_part
from functrain.io._source import Source, examples_of
from functrain.models import Decoder
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import HFModel, hf_sized_config
from functrain.models._decoder.families import gemma3, hf_config
from functrain.models._decoder.families._family import Stored
from functrain.models._decoder.families.connectome import MODEL_TYPE as CONNECTOME_GPT
from functrain.models._decoder.weights import hf_tensor, leaves_from_hf, stored_by_leaf, stored_tensors, tied_as_stored
from functrain.tree import Params


class DecoderReader(Reader):
    model: Decoder

    def __init__(self, model: Decoder, weights: Mapping[str, Tensor]) -> None:
        self.carried = [name for name in weights if is_of_other_part(name)]
        carried = set(self.carried)
        self._names = [name for name in weights if name not in carried]
        is_gemma3 = model.config.family == "gemma3_text"
        stored_names = {gemma3.text_only_name(name) if is_gemma3 else name: name for name in self._names}
        self._weights = _Renamed(weights, stored_names)
        self.model = tied_as_stored(model, self._weights)
        self._was_untied = self.model is not model

    @property
    def leaf_names(self) -> list[str]:
        return list(self.model.axes.patterns)

    @property
    def sizes(self) -> dict[str, int]:
        return fresh_sizes(self.model.config)

    def leaves(self) -> Iterator[tuple[str, Tensor]]:
        return leaves_from_hf(self.model, self._weights, False)

    def leaf(self, name: str) -> Tensor:
        return dict(leaves_from_hf(self.model, self._weights, False, only=self._tensors_of[name]))[name]

    @cached_property
    def _tensors_of(self) -> dict[str, list[Stored]]:
        return stored_by_leaf(self.model, self._weights)

    def config(self, original: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**original, "tie_word_embeddings": False} if self._was_untied else original

    def source(self, in_float32: Collection[str] | None) -> Source:
        if not self.carried:  # The family's table has all that an export needs.
            return Source()
        return Source(examples_of(self._names), None, self.model.config.layers, self.model.config.width)


class _Renamed(Mapping[str, Tensor]):
    """This shows some of the weights under other names, and reads each only when it is asked for."""

    def __init__(self, weights: Mapping[str, Tensor], stored_names: Mapping[str, str]) -> None:
        self._weights = weights
        self._stored_names = stored_names

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[self._stored_names.get(name, name)]

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names or name in self._weights  # GPTQ's zero biases are there, but not listed.

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __len__(self) -> int:
        return len(self._stored_names)


class DecoderWriter(Writer):
    model: Decoder

    def __init__(self, model: Decoder, source: Source, carried: Params) -> None:
        self.model = model
        self.carried = carried
        self._multimodal_config = source.config if carried else None
        self._text_goes_first = any(name.startswith("language_model.") for name in source.names)

    def stored(self, packed: Collection[str] = ()) -> list[Stored]:
        published = list(stored_tensors(self.model))
        experts = {part for stored in published if isinstance(stored.expert, int) for part in stored.parts}
        # Once a folder has a quantization_config, transformers takes experts that lie apart to be packed.
        if packed and experts and experts.isdisjoint(packed):
            return list(stored_tensors(self.model, in_memory=True))
        return published

    def tensors(self, stored: Stored, params: Params) -> Params:
        return {self._name(stored, self._text_goes_first): hf_tensor(self.model, stored, params)}

    def stored_in_memory(self) -> list[Stored]:
        return list(stored_tensors(self.model, in_memory=True))

    def tensor_in_memory(self, stored: Stored, params: Params) -> Tensor:
        return hf_tensor(self.model, stored, params)

    def _name(self, stored: Stored, text_goes_first: bool) -> str:
        return gemma3.multimodal_name(stored.name, text_goes_first) if self._multimodal_config else stored.name

    def config(self, original: Mapping[str, Any]) -> dict[str, Any]:
        config = hf_config(self.model, original)
        return gemma3.multimodal_config(self._multimodal_config, config) if self._multimodal_config else config

    @property
    def refusal(self) -> str:
        return "transformers has no class for a connectome GPT" if self.model.config.family == CONNECTOME_GPT else ""

    def obstacle(self, stored: Stored) -> str:
        if stored.transposed:
            return "compressed-tensors misloads GPT-2's Conv1D layers"
        if stored.expert == "all":
            return "compressed-tensors needs each expert's matrices apart, and this family stacks them"
        return ""

    def modules(self, stored: Stored) -> list[str]:
        names = (self._name(stored, self._text_goes_first), self._name(stored, False))
        return list(dict.fromkeys(name.removesuffix(".weight") for name in names))

    def plain_modules(self, packed: Collection[Stored]) -> list[str]:
        matrices = {f"{name}.weight" for name in (*self.model.routers, *self.model.in_blocks)}
        plain = [
            stored for stored in stored_tensors(self.model) if stored.parts[0] in matrices and stored not in packed
        ]
        return ["lm_head", "embed_out", *(name for stored in plain for name in self.modules(stored))]


def with_mlps_padded(hf: HFModel, multiple: int) -> HFModel:
    size_of = fresh_sizes(hf.model.config)
    wider = {axis: size + -size % multiple for axis, size in size_of.items() if kind_of(axis) == "mlp"}
    if all(size == size_of[axis] for axis, size in wider.items()):
        return hf
    model = Decoder(hf_sized_config(hf.model.config, size_of | wider))
    padded = fresh_sizes(model.config)
    true_widths = {axis: size for axis, size in size_of.items() if size != padded[axis]} | hf.widths
    return HFModel(model, axes.pad(hf.model.axes, hf.params, padded), true_widths, hf.masks)
