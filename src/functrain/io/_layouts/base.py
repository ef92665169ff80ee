"""What the reader and the writer of folders ask of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from functrain.io._source import Source
from functrain.models import Model
from functrain.models._decoder.families._family import Stored
from functrain.tree import Params


class Reader(ABC):
    """A reader takes a model's leaves from a folder's weights. It raises an `InputError` if they do not fit."""

    model: Model
    """This is the model that was given, but untied if the weights have a head that differs from the embedding."""
    carried: list[str]
    """These weights belong to parts that the model does not run."""

    @property
    @abstractmethod
    def leaf_names(self) -> list[str]:
        """These are the leaves, in the model's order."""

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """These are the sizes that the config gives to the model's axes."""

    @abstractmethod
    def leaves(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each leaf in its own memory, and in fp32 if it holds floats."""

    @abstractmethod
    def leaf(self, name: str) -> Tensor:
        """Read one leaf again, and no more of the weights than it needs."""

    def table(self, name: str) -> Tensor | None:
        """Return the stored tensor of a leaf, if that is a table whose rows the model looks up as they are stored."""
        return None

    @abstractmethod
    def config(self, original: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the config of `model`, given the folder's."""

    @abstractmethod
    def source(self, in_float32: Collection[str] | None) -> Source:
        """Return what an export must know of this folder. A folder of 16 bits has the weights `in_float32`."""


class Writer(ABC):
    """A writer gives the tensors and the config of a folder. Its messages say why compressed-tensors cannot pack."""

    model: Model
    carried: Params
    """These tensors go to the folder as they are, under these names."""

    @abstractmethod
    def stored(self, packed: Collection[str] = ()) -> list[Stored]:
        """Return what the folder stores, if the leaves that are named will be `packed`."""

    @abstractmethod
    def tensors(self, stored: Stored, params: Params) -> Params:
        """Return the folder's tensors for one of those. `params` may also have the scales of each row."""

    @abstractmethod
    def stored_in_memory(self) -> list[Stored]:
        """Return the tensors as transformers holds them once it has loaded the folder, with the experts stacked."""

    @abstractmethod
    def tensor_in_memory(self, stored: Stored, params: Params) -> Tensor:
        """Return one of those. `params` may also have codes, or the scales of each row."""

    @abstractmethod
    def config(self, original: Mapping[str, Any]) -> dict[str, Any]:
        """Return the folder's config, given the bundle's."""

    @abstractmethod
    def obstacle(self, stored: Stored) -> str:
        """Say why transformers would not load this packed."""

    @abstractmethod
    def modules(self, stored: Stored) -> list[str]:
        """Return the names by which transformers and vLLM know the layers that hold this."""

    @abstractmethod
    def plain_modules(self, packed: Collection[Stored]) -> list[str]:
        """Return the names of the layers that a server could take for linear ones, and that are not `packed`."""

    @property
    def refusal(self) -> str:
        """This says why transformers would load no packed folder of this model at all."""
        return ""

    def needs_weight(self, stored: Stored) -> bool:
        """Tell whether loading fails if this layer has no `weight`, as is so while its codes are packed in words."""
        return False

    def keeps_float32(self, stored: Stored) -> bool:
        """Tell whether this stays in fp32, whatever the type of the folder is."""
        return False

    @property
    def unrun_names(self) -> list[str]:
        """These are the names of the tensors that the model does not run, in the folder and in transformers."""
        return list(self.carried)
