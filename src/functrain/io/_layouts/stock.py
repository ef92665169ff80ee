"""The layout of the folders of transformers' own models comes from transformers' rules, and from the source."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from functrain import axes, parallel
from functrain.errors import InputError, first_line
from functrain.io._layouts.base import Reader, Writer
from functrain.io._layouts.carried import after_cut_of_blocks, is_of_other_part, layer_of
from functrain.io._layouts.conversions import Conversion, rules_of
from functrain.io._source import Source, examples_of, pattern_of
from functrain.models import ModuleLM
from functrain.models._decoder.families._family import Stored
from functrain.models._wrapped.stock import stock_model, with_text_settings
from functrain.tree import Params

# Older versions of transformers stored these constants.
_CONSTANTS = re.compile(r"inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$|\._float_tensor$")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def _blocks_path(model: ModuleLM) -> str:
    return model.wiring.blocks[0].rpartition(".")[0]


class StockReader(Reader):
    model: ModuleLM

    def __init__(self, model: ModuleLM, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._sort_weights(model)
        if self._differing_ties():
            untied = with_text_settings(model.config or {}, {"tie_word_embeddings": False})
            self._sort_weights(stock_model(untied | {"tie_word_embeddings": False}))

    def _sort_weights(self, model: ModuleLM) -> None:
        """Find the conversions that give each leaf, and the weights that belong to no leaf."""
        self.model = model
        self._rules = rules_of(model.config or {})
        tied_to = model.skeleton.tied_to
        leaf_of_tensor = {tied_to[slot.key]: name for name, slot in model.slots.items()}
        self._places: dict[str, list[tuple[Conversion, str]]] = {name: [] for name in model.slots}
        """This has the conversions and keys that give each leaf. A leaf that is tied may have several."""
        self._unused: list[Conversion] = []
        # GPTQ's tools give every matrix a bias. Those that are all zeros are there, but not listed.
        listed = set(self._weights)
        biases = {name.removesuffix("weight") + "bias" for name in listed}
        zero_biases = {name for name in biases - listed if name in self._weights}
        for conversion in self._rules.loading(listed | zero_biases):
            keys = [key for key in conversion.outputs if tied_to.get(key) in leaf_of_tensor]
            for key in keys:
                self._places[leaf_of_tensor[tied_to[key]]].append((conversion, key))
            if not keys and zero_biases.isdisjoint(conversion.inputs) and not _CONSTANTS.search(conversion.outputs[0]):
                self._unused.append(conversion)
        self.carried = [name for conversion in self._unused for name in conversion.inputs]

    def _differing_ties(self) -> list[tuple[str, str]]:
        """Return the pairs of keys that the config ties, and that the weights give different values."""
        pairs = []
        for places in self._places.values():
            for conversion, key in places[1:]:
                first_conversion, first_key = places[0]
                first = self._converted(first_conversion)[first_key]
                if not torch.equal(first.float(), self._converted(conversion)[key].float()):
                    pairs.append((key, first_key))
        return pairs

    @property
    def leaf_names(self) -> list[str]:
        return list(self.model.slots)

    @property
    def sizes(self) -> dict[str, int]:
        return axes.sizes(self.model.axes, self.model.meta_leaves)

    def leaves(self) -> Iterator[tuple[str, Tensor]]:
        self._require_fitting_names()
        last_conversion = None
        for name, places in self._places.items():
            if not places:
                yield name, self.leaf(name)
                continue
            conversion, key = places[0]
            if conversion is not last_conversion:
                tensors = self._converted(conversion)
                last_conversion = conversion
            yield name, self._as_leaf(name, conversion, tensors[key])

    def leaf(self, name: str) -> Tensor:
        if not self._places[name]:
            return self.model.skeleton.buffers[self.model.slots[name].key].clone()
        conversion, key = self._places[name][0]
        return self._as_leaf(name, conversion, self._converted(conversion)[key])

    def table(self, name: str) -> Tensor | None:
        if name not in self.model.token_leaves:
            return None
        conversion, _ = self._places[name][0]
        return None if conversion.converter else self._weights[min(conversion.inputs)]

    def _require_fitting_names(self) -> None:
        for name, slot in self.model.slots.items():
            has_default = slot.key in self.model.skeleton.buffers and self._rules.can_do_without(slot.key)
            if not self._places[name] and not has_default:
                raise InputError(f"The weights lack {slot.key}, which the model's config calls for.")
        for conversion in self._unused:
            name = next(iter(conversion.inputs))
            if not self._is_of_other_part(name, conversion.outputs[0]):
                raise InputError(f"The weights hold {name}, for which the model's config has no place.")
        for key, first_key in self._differing_ties():
            raise InputError(f"{key} differs from {first_key}, though the model has one tensor for both.")

    def _is_of_other_part(self, name: str, key: str) -> bool:
        if key in self._rules.shapes or self._rules.ignores(key) or self._rules.ignores(name):
            return True
        layer = layer_of(key, _blocks_path(self.model))
        if layer is None:
            return is_of_other_part(name)
        config = self.model.config or {}
        settings = {**config, **(config.get("text_config") or {})}
        extra_layers = max(count if isinstance(count := settings.get(name), int) else 0 for name in _PREDICTION_LAYERS)
        return 0 <= layer - len(self.model.blocks) < extra_layers

    def _converted(self, conversion: Conversion) -> Params:
        try:
            return self._rules.run(conversion, self._weights)
        except InputError:
            raise
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{min(conversion.inputs)} and the tensors beside it do not make up {conversion.outputs[0]}: "
                f"{first_line(error)}."
            ) from error

    def _as_leaf(self, name: str, conversion: Conversion, tensor: Tensor) -> Tensor:
        slot = self.model.slots[name]
        if tensor.shape != slot.shape:
            stored_name = slot.key if conversion.converter else min(conversion.inputs)
            raise InputError(
                f"{stored_name} has shape {tuple(tensor.shape)} in the file, and {slot.shape} in the model."
            )
        if tensor.dtype in (torch.int8, torch.uint8, torch.float8_e4m3fn) and name not in self.model.constants:
            raise InputError(f"{min(conversion.inputs)} holds quantized codes, and the weights lack its scales.")
        dtype = self.model.meta_leaves[name].dtype
        # The leaf gets its own memory, because a view of the stored tensor could not be donated.
        return slot.to_leaf(tensor).to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()

    def config(self, original: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.model.config or {}

    def source(self, in_float32: Collection[str] | None) -> Source:
        patterns = None
        if in_float32 is not None:
            first_names = {leaf: min(places[0][0].inputs) for leaf, places in self._places.items() if places}
            patterns = tuple(sorted({pattern_of(leaf) for leaf, name in first_names.items() if name in in_float32}))
        return Source(examples_of(self._weights), patterns, len(self.model.blocks))


class StockWriter(Writer):
    model: ModuleLM

    def __init__(self, model: ModuleLM, source: Source, carried: Params) -> None:
        self.model = model
        self._source = source
        self._given_carried = carried
        self._rules = rules_of(model.config or {})
        self._leaf_of_key = self._keys_to_store()
        self._conversions: dict[Stored, Conversion] = {}

    def _keys_to_store(self) -> dict[str, str]:
        """Return the leaf of each key to store. A tied leaf takes the source's key, or else not the head's."""
        tied_to = self.model.skeleton.tied_to
        in_source = {pattern_of(key) for each in self._rules.loading(self._source.names) for key in each.outputs}
        head = f"{self.model.wiring.head}."
        by_preference = sorted(tied_to, key=lambda key: (pattern_of(key) not in in_source, key.startswith(head)))
        key_of_tensor = {tied_to[key]: key for key in reversed(by_preference)}
        return {key_of_tensor[tied_to[slot.key]]: name for name, slot in self.model.slots.items()}

    def _saving(self, keys: Collection[str], packed: Collection[str] = ()) -> list[Conversion]:
        return self._rules.saving(keys, self._source.names, with_prefixes=bool(self._given_carried), packed=packed)

    @cached_property
    def carried(self) -> Params:  # type: ignore[override]
        carried = dict(self._given_carried)
        if not self._source.names:  # They come from a module in memory, so they have its keys.
            in_memory = {key: carried.pop(key) for key in self._rules.shapes if key in carried}
            for conversion in self._saving(in_memory):
                carried |= self._rules.run(conversion, in_memory)
        depth = len(self.model.blocks)
        if carried and self._source.depth not in (0, depth):
            key = next(key for key in self._leaf_of_key if layer_of(key, _blocks_path(self.model)) == 0)
            blocks_path = self._saving([key])[0].outputs[0].partition(".0.")[0]
            carried = after_cut_of_blocks(carried, blocks_path, self._source.depth, depth)
        return carried

    def stored(self, packed: Collection[str] = ()) -> list[Stored]:
        self._conversions = {}
        for conversion in self._saving(self._leaf_of_key, {self.model.slots[name].key for name in packed}):
            parts = tuple(self._leaf_of_key[key] for key in conversion.inputs)
            slot = self.model.slots[parts[0]]
            stored = Stored(conversion.outputs[0], parts, slot.transposed)
            if slot.by_expert and parts[0].endswith(".weight"):
                stored = stored._replace(expert="each" if len(conversion.outputs) >= slot.shape[0] > 1 else "all")
            self._conversions[stored] = conversion
        return list(self._conversions)

    def tensors(self, stored: Stored, params: Params) -> Params:
        conversion = self._conversions[stored]
        in_memory = {
            key: self.model.slots[part].to_stock(parallel.whole(params[part]))
            for key, part in zip(conversion.inputs, stored.parts, strict=True)
        }
        tensors = self._rules.run(conversion, in_memory)
        # safetensors refuses tensors that share memory, as the experts of one leaf do.
        return {name: tensor.clone() if len(tensors) > 1 else tensor.contiguous() for name, tensor in tensors.items()}

    def stored_in_memory(self) -> list[Stored]:
        return [Stored(key, (leaf,), self.model.slots[leaf].transposed) for key, leaf in self._leaf_of_key.items()]

    def tensor_in_memory(self, stored: Stored, params: Params) -> Tensor:
        return self.model.slots[stored.parts[0]].to_stock(parallel.whole(params[stored.parts[0]]))

    def config(self, original: Mapping[str, Any]) -> dict[str, Any]:
        config = dict(self.model.config or {})
        module = self._rules.module
        is_text_class = module.config.model_type != config["model_type"] and "text_config" in config
        was_multimodal = self._given_carried or any("language_model." in name for name in self._source.names)
        if (
            is_text_class and self._rules.loads_by_own_config and not was_multimodal
        ):  # Without a tower, the folder is that of the text model.
            config = {**config["text_config"], "model_type": module.config.model_type}
            config["tie_word_embeddings"] = "head.weight" not in self.model.slots
        return config | {"architectures": config.get("architectures") or [type(module).__name__]}

    def keeps_float32(self, stored: Stored) -> bool:
        if self._source.float32 is None:
            return self._rules.keeps_float32(self.model.slots[stored.parts[0]].key)
        return pattern_of(stored.parts[0]) in self._source.float32

    @cached_property
    def refusal(self) -> str:
        if classes := self._rules.replaced_when_packed:
            return f"transformers loads no {classes[0]} from a packed folder"
        if lost := self._rules.takes_for_packed([*self._leaf_of_key, *filter(is_of_other_part, self._source.names)]):
            return f"transformers loses {lost[0]} in a packed folder"
        return ""

    def obstacle(self, stored: Stored) -> str:
        if stored.expert == "all" or (stored.expert and stored.transposed):
            return "compressed-tensors needs each expert's matrices apart, and this family stacks them"
        if stored.transposed:
            return "compressed-tensors misloads Conv1D layers"
        if stored.expert:
            return ""
        key = self.model.slots[stored.parts[0]].key
        if not self._rules.finds_packed(stored.name, key):
            return "transformers does not find their codes in a folder"
        return ""

    def needs_weight(self, stored: Stored) -> bool:
        return self.model.slots[stored.parts[0]].key.removesuffix(".weight") in self._rules.read_at_loading

    def modules(self, stored: Stored) -> list[str]:
        conversion = self._conversions[stored]
        if stored.expert:  # One pattern stands for all experts of a layer.
            layer = re.search(r"(^|\.)(\w+\.\d+)\.", stored.name)
            return [rf"re:(.*\.)?{re.escape(layer[2]) if layer else ''}\..*\bexperts(\..*)?$"]
        return list(dict.fromkeys(name.removesuffix(".weight") for name in (*conversion.outputs, *conversion.inputs)))

    def plain_modules(self, packed: Collection[Stored]) -> list[str]:
        module = self._rules.module
        tables = {f"{path}.weight" for path, part in module.named_modules() if isinstance(part, nn.Embedding)}
        used_paths = {slot.rpartition(".")[0] for slot in self.model.wiring.leaves}
        packed_keys = {key for stored in packed for key in self._conversions[stored].inputs}
        names = [
            path
            for path, part in module.named_modules(remove_duplicate=False)
            if isinstance(part, nn.Linear) and f"{path}.weight" not in packed_keys
            if path in used_paths or not is_of_other_part(path)
        ]
        # vLLM has linear layers where transformers has bare parameters, as in routers.
        for stored, conversion in self._conversions.items():
            key = next(iter(conversion.inputs))
            is_matrix = key.endswith(".weight") and self._rules.shapes[key].ndim == 2 and key not in tables
            if stored not in packed and (is_matrix or stored.expert):
                names += self.modules(stored)
        return list(dict.fromkeys(names))

    @property
    def unrun_names(self) -> list[str]:
        used = {self.model.skeleton.tied_to[key] for key in self._leaf_of_key}
        return [*self.carried, *(key for key, first in self.model.skeleton.tied_to.items() if first not in used)]
