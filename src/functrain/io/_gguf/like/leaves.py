"""Matching reads a model one leaf at a time, and asks llama.cpp's table of names where to look first."""

from collections import defaultdict
from collections.abc import Iterator

import gguf
from torch import Tensor

from functrain import parallel
from functrain.models import Decoder, Model, ModuleLM
from functrain.models._bundle import Bundle
from functrain.models._decoder.weights import stored_tensors


class Leaves(dict[str, Tensor]):
    """These are a model's leaves without those of its overlays. Each is read when it is asked for, and is not kept."""

    def __init__(self, bundle: Bundle) -> None:
        self.model = bundle.model
        self._params = bundle.params
        self.shapes = {name: tuple(bundle.params[name].shape) for name in self.model.plain_leaves(bundle.params)}

    def __missing__(self, name: str) -> Tensor:
        """Return a leaf as the model computes with it, whole, in fp32 and on the host."""
        matrix = name.removesuffix(".weight")
        if matrix in self.model.overlayable:
            leaf = self.model.overlays.computed(self._params, matrix)
        else:
            leaf = parallel.whole(self._params[name])
        return leaf.detach().to("cpu").float()

    def of_block(self, index: int | None) -> list[str]:
        """Return the names of one block's leaves, or with None of those outside the blocks."""
        if index is not None:
            return list(self.model.block_leaves(self.shapes, index))
        prefixes = tuple(self.model.prefix(block) for block in range(len(self.model.blocks)))
        return [name for name in self.shapes if not name.startswith(prefixes)]


def usual_leaves(model: Model, architecture: str) -> dict[str, list[tuple[str, ...]]]:
    """Return, for a tensor's name in the file, the stacks of leaves to which the `gguf` package gives that name.

    The converter departs from that table for many families, and the package may not know a new one at all. So a name
    only ever chooses among leaves whose values fit.
    """
    usual: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    usual["token_embd.weight"].append(("embed.weight",))
    usual["output.weight"].append((f"{model.head_name}.weight",))
    by_name = {name: known for known, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture in by_name:
        table = gguf.get_tensor_name_map(by_name[architecture], len(model.blocks))
        for key, leaves in _keys_in_transformers(model):
            key = key.replace("language_model.", "")
            for spelling in (key, key.replace("_bias", ".bias"), key.replace("_bias", "_proj.bias")):
                name = table.get_name(spelling, try_suffixes=(".weight", ".bias"))
                if name and leaves not in usual[name]:
                    usual[name].append(leaves)
    return dict(usual)


def _keys_in_transformers(model: Model) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(model, ModuleLM):
        yield from ((slot.key, (leaf,)) for leaf, slot in model.slots.items())
    elif isinstance(model, Decoder):
        yield from ((stored.name, stored.parts) for stored in stored_tensors(model))
