"""A folder may hold parts that the language model does not run: towers, and heads that predict further tokens."""

import re
from collections.abc import Collection, Iterable

from functrain.tree import Params

_PART = re.compile(
    r"(\w+_)?(visual|vision|video|image|audio|speech|mtp|nextn)(_\w+)?|(multi_?modal|mm)_\w+|vqmodel|talker|token2wav"
    r"|encoder|pooler|seq_relationship"
)


def is_of_other_part(name: str) -> bool:
    """Tell whether a tensor for which the model has no place is named as those of a tower or a prediction head are."""
    for word in name.split("."):
        if word.isdigit():  # Whatever lies within a block belongs to the language model.
            return False
        if _PART.fullmatch(word):
            return True
    return False


def layer_of(name: str, blocks_path: str) -> int | None:
    """Return the index that a tensor has in the list of blocks, which a folder has under `blocks_path`."""
    match = re.match(rf"{re.escape(blocks_path)}\.(\d+)\.", name)
    return int(match[1]) if match else None


def after_cut_of_blocks(carried: Params, blocks_path: str, old_depth: int, depth: int) -> Params:
    """Return the tensors for a model that has lost blocks. A prediction head that follows the blocks moves up.

    Tensors that lay within a block, and that no code reads, are left out: nothing tells where that block went.
    """
    moved = {}
    for name, tensor in carried.items():
        layer = layer_of(name, blocks_path)
        if layer is None:
            moved[name] = tensor
        elif layer >= old_depth:
            moved[name.replace(f"{blocks_path}.{layer}.", f"{blocks_path}.{layer - old_depth + depth}.", 1)] = tensor
    return moved


def module_patterns(carried: Iterable[str], packed_modules: Collection[str]) -> list[str]:
    """Return patterns for compressed-tensors that match the layers of the carried tensors, and no packed one.

    A server puts prefixes of its own before a tower's name, so each pattern takes the tower wherever it lies.
    """
    patterns: list[str] = []
    for name in carried:
        module = name.rpartition(".")[0]
        if not module or any(re.match(pattern, module) for pattern in patterns):
            continue
        words = module.removeprefix("model.").split(".")
        first_of_part = next((place for place, word in enumerate(words) if _PART.fullmatch(word)), 0)
        for count in range(first_of_part + 1, len(words) + 1):
            pattern = rf"(.*\.)?{re.escape('.'.join(words[first_of_part:count]))}(\..*)?$"
            if not any(re.match(pattern, packed) for packed in packed_modules):
                patterns.append(pattern)
                break
    return [f"re:{pattern}" for pattern in patterns]
