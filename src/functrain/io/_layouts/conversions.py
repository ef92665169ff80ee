"""Published tensors differ in name and layout from those that transformers holds in memory.

transformers keeps its rules for that in modules that are not public. Only this file uses them. A *name* is a tensor's
in a folder, and a *key* is its name in the module's state dict.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from functrain import parallel
from functrain.io._source import indices_in, pattern_of
from functrain.models._wrapped.stock import build
from functrain.tree import Params

_PACKED_SUFFIXES = ("_packed", "_scale", "_shape")


class Conversion(NamedTuple):
    """A conversion makes some tensors from others. Without a `converter`, it only gives one tensor another name."""

    inputs: dict[str, str | None]
    """Each input has the pattern of the converter that it matches."""
    outputs: list[str]
    converter: Any = None
    target: str = ""
    """The converter makes the names of its outputs from this."""
    rename: Callable[[str], str] = str


def rules_of(config: Mapping[str, Any]) -> "Rules":
    return _rules_of(json.dumps(config))


@lru_cache(maxsize=8)
def _rules_of(config_text: str) -> "Rules":
    return Rules(json.loads(config_text))


class Rules:
    """These are the rules by which transformers loads and saves the model of one config."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._config = config
        self.module = self._on_meta_device()
        self.shapes: Params = self.module.state_dict()
        self._transforms = get_model_conversion_mapping(self.module)
        self._usual_transforms = get_model_conversion_mapping(self.module, add_legacy=False)

    def _on_meta_device(self) -> Any:
        with torch.device("meta"):
            return build(self._config)

    # These convert tensors.

    def run(self, conversion: Conversion, tensors: Mapping[str, Tensor]) -> Params:
        """Return the outputs of a conversion, whose inputs are among `tensors`."""
        if conversion.converter is None:
            (name,) = conversion.inputs
            return {conversion.outputs[0]: parallel.whole(tensors[name])}
        converter = deepcopy(conversion.converter)  # It collects its inputs in itself.
        for name, pattern in conversion.inputs.items():
            converter.add_tensor(conversion.target, name, pattern, parallel.whole(tensors[name]))
        outputs = converter.convert(conversion.target, model=self.module, config=self.module.config)
        return {conversion.rename(name): out[0] if isinstance(out, list) else out for name, out in outputs.items()}

    def loading(self, names: Iterable[str], transforms: Sequence[Any] | None = None) -> list[Conversion]:
        """Return the conversions from a folder's tensors to the module's. The module may have no place for some."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        renamings, converters = _apart(deepcopy(self._transforms) if transforms is None else transforms)
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self.module.base_model_prefix
        conversions = []
        by_target: dict[str, Conversion] = {}
        for name in sorted(names, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, prefix, self.shapes)
            if key not in self.shapes and name in self.shapes:
                key, pattern = name, None
            if pattern is None:
                conversions.append(Conversion({name: None}, [key]))
                continue
            if key not in by_target:
                targets = by_pattern[pattern].target_patterns
                keys = [key.replace(targets[0], target) for target in targets]
                by_target[key] = Conversion({}, keys, by_pattern[pattern], key)
                conversions.append(by_target[key])
            by_target[key].inputs[name] = pattern
        return conversions

    def saving(
        self, keys: Collection[str], examples: Sequence[str], *, with_prefixes: bool, packed: Collection[str] = ()
    ) -> list[Conversion]:
        """Return the conversions from the module's tensors to a folder that is laid out as these `examples` are.

        With no examples, it is laid out as transformers does by default. `with_prefixes` then names a text model's
        tensors as they are within the multimodal one. The keys that are `packed` will be stored as codes.
        """
        from transformers.core_model_loading import PrefixChange

        if examples:
            transforms = deepcopy(self._transforms)
            self.loading(examples, transforms)
            transforms = [transform for transform in transforms if transform.was_used()]
        else:
            is_of_root = [
                isinstance(each, PrefixChange) and each.scope_prefix is None for each in self._usual_transforms
            ]
            transforms = [
                transform
                for transform, adds_prefix in zip(self._usual_transforms, is_of_root, strict=True)
                if not isinstance(transform, PrefixChange) or (adds_prefix and with_prefixes)
            ]
        renamings, converters = _apart(transforms)
        if packed:
            converters = [converter for converter in converters if not _takes_weights(converter)]
            converters += filter(_merges_experts, _apart(self._usual_transforms)[1])

        # Some of transformers' rules cannot be reversed. It also loads a folder in the module's own layout.
        for attempt in ((renamings, converters), (renamings, []), ([], [])):
            try:
                conversions = self._reversed(keys, examples, packed, *attempt)
                if self._loads_back(conversions):
                    return conversions
            except Exception:
                continue
        return [Conversion({key: None}, [key]) for key in keys]

    def _reversed(
        self,
        keys: Collection[str],
        examples: Sequence[str],
        packed: Collection[str],
        renamings: list[Any],
        converters: list[Any],
    ) -> list[Conversion]:
        from transformers.core_model_loading import apply_converters, apply_renamings, dot_natural_key

        renamings = [renaming.reverse_transform() for renaming in reversed(renamings)]
        reverses = {converter.reverse_transform(): converter for converter in reversed(converters)}
        by_pattern = {pattern: reverse for reverse in reverses for pattern in reverse.source_patterns}
        spellings = self._spellings(examples)

        def renamed(name: str) -> str:
            if pattern_of(name) in spellings:
                return spellings[pattern_of(name)].format(*indices_in(name))
            return str(apply_renamings(name, renamings))

        by_target: dict[str, Conversion] = {}
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = apply_converters(key, list(reverses))
            # In a packed folder, only packed experts lie apart, and no other packed matrix is converted.
            if pattern and packed and _merges_experts(reverses[by_pattern[pattern]]) != (key in packed):
                pattern = None
            if pattern is None:
                by_target[key] = Conversion({key: None}, [renamed(key)])
            else:
                by_target.setdefault(target, Conversion({}, [], by_pattern[pattern], target, renamed))
                by_target[target].inputs[key] = pattern
        return [each._replace(outputs=list(self.run(each, self.shapes))) for each in by_target.values()]

    def _spellings(self, examples: Sequence[str]) -> dict[str, str]:
        """Return the pattern that the examples have for each pattern of keys. A reversed rule may give another."""
        spellings = {}
        for conversion in self.loading(examples):
            name, key = next(iter(conversion.inputs)), conversion.outputs[0]
            if conversion.converter is None and key in self.shapes and indices_in(name) == indices_in(key):
                spellings[pattern_of(key)] = pattern_of(name)
        return spellings

    def _loads_back(self, conversions: list[Conversion]) -> bool:
        stored = {name: tensor for each in conversions for name, tensor in self.run(each, self.shapes).items()}
        loaded = {key: tensor.shape for each in self.loading(stored) for key, tensor in self.run(each, stored).items()}
        return loaded == {key: self.shapes[key].shape for each in conversions for key in each.inputs}

    # These tell what transformers makes of a folder.

    @property
    def loads_by_own_config(self) -> bool:
        """This tells whether the module's own config finds its class. That of a text model may need the whole one's."""
        from transformers import AutoModelForCausalLM

        return type(self.module.config) in AutoModelForCausalLM._model_mapping

    def ignores(self, key: str) -> bool:
        """Tell whether transformers passes in silence over a tensor for which the module has no place."""
        return any(re.search(pattern, key) for pattern in self.module._keys_to_ignore_on_load_unexpected or ())

    def can_do_without(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.module._keys_to_ignore_on_load_missing or ())

    def keeps_float32(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.module._keep_in_fp32_modules_strict or ())

    def finds_packed(self, name: str, key: str) -> bool:
        """Tell whether the codes and scales of the weight `name` would reach the linear layer that has this key."""
        from transformers.core_model_loading import rename_source_key

        renamings, converters = _apart(self._transforms)
        packed_keys = {key + suffix: True for suffix in _PACKED_SUFFIXES}
        for suffix in _PACKED_SUFFIXES:
            loaded = rename_source_key(name + suffix, renamings, converters, self.module.base_model_prefix, packed_keys)
            if loaded != (key + suffix, None):
                return False
        return True

    def takes_for_packed(self, names: Iterable[str]) -> list[str]:
        """Return those of the names that transformers loses in a packed folder, unless they are packed experts."""
        converted = [each for each in self.loading(names) if each.converter and _takes_weights(each.converter)]
        return [name for each in converted if each.target in self.shapes for name in each.inputs]

    @cached_property
    def replaced_when_packed(self) -> list[str]:
        """transformers loads a packed folder into other classes than these, with other tensors."""
        from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as PATCHES

        patches: Mapping[str, Any] = PATCHES
        patched = {name for name, patch in patches.items() if "compressed-tensors" in patch["quantization_methods"]}
        return sorted(patched & {type(part).__name__ for part in self.module.modules()})

    @cached_property
    def read_at_loading(self) -> set[str]:
        """After loading, the family's code asks these linear layers for their `weight`, which a packed one lacks."""
        module = self._on_meta_device()
        paths = {part: path for path, part in module.named_modules() if isinstance(part, nn.Linear)}
        weights = {part: part._parameters.pop("weight") for part in paths if "weight" in part._parameters}
        for part in module.modules():
            part._is_hf_initialized = False
        read = set()
        while True:
            try:
                with torch.device("meta"):
                    module.initialize_weights()  # Each call goes on from where the last one stopped.
            except AttributeError as error:
                if not isinstance(error.obj, nn.Linear) or error.obj not in weights:
                    return set(paths.values())
                error.obj._parameters["weight"] = weights.pop(error.obj)
                read.add(paths[error.obj])
            else:
                return read


def _apart(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the transforms that only rename, and those that convert."""
    from transformers.core_model_loading import WeightConverter

    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def _takes_weights(converter: Any) -> bool:
    return all(pattern.endswith(".weight") for pattern in converter._original_source_patterns)


def _merges_experts(converter: Any) -> bool:
    """Tell whether a converter stacks the matrices of experts that lie apart, and does no more than that."""
    operations = [type(operation).__name__ for operation in converter.operations]
    return _takes_weights(converter) and operations in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
