"""A family translates between a Hugging Face model and the decoder: its config, and the names of its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from functrain import limits
from functrain.errors import InputError
from functrain.models._decoder.config import Config
from functrain.models._decoder.families._settings import HFConfig, require_layers_within_limit


class Stored(NamedTuple):
    """This says how one Hugging Face module stores one or more of the decoder's.

    In `name` and in `parts`, `{i}` stands for the index of a layer.
    """

    name: str
    """This is the Hugging Face name."""
    parts: tuple[str, ...]
    """These are the decoder's names. Their weights, and their biases, are stacked along the output axis."""
    transposed: bool = False
    """If true, the weight is stored as (inputs, outputs)."""
    by_head: bool = False
    """If true, the parts alternate, one head of each at a time."""
    expert: int | Literal["each", "all"] | None = None
    """With "all", one tensor holds every expert, as (experts, outputs, inputs). With "each", every expert has its own
    module, and `{e}` in the name stands for its index. A number is that index, once it has been filled in."""
    less_one: bool = False
    """If true, a norm weight is stored with 1 subtracted."""


@dataclass(frozen=True)
class Family:
    """This is all that the decoder needs in order to load and save one Hugging Face architecture."""

    map_config: Callable[[HFConfig], Config]
    """This turns a Hugging Face config into the decoder's. Callers use `read_config`, which also checks the size."""
    write_config: Callable[[HFConfig, Config], dict[str, Any]]
    """This updates the Hugging Face config that a model came from to the sizes of a `Config`."""
    modules: tuple[Stored, ...]
    trunk: str
    """The names lack this prefix in a model that was saved without its head."""
    ignored: str
    """This regular expression matches the stored tensors that are constants, and not weights."""

    def read_config(self, hf: HFConfig) -> Config:
        """Return the decoder's config, refusing one that is too large before anything is built or allocated."""
        config = self.map_config(hf)
        require_layers_within_limit(config.layers)
        parameters = _matrix_parameters(config)
        if parameters > limits.PARAMETERS:
            raise InputError(
                f"The sizes in the model's config come to {parameters:,} parameters, "
                f"and the limit is {limits.PARAMETERS:,}."
            )
        return config


def _matrix_parameters(config: Config) -> int:
    """Estimate the number of parameters in the model's matrices. One dimension of each matrix is the width."""
    attention_vectors = 2 * (config.heads + config.kv_heads) * config.head_dim
    mlp_width = config.mlp
    if config.mixture:
        mlp_width = max(mlp_width, config.mixture.experts * config.mixture.mlp)
    mlp_vectors = (3 if config.gated else 2) * mlp_width
    token_vectors = config.vocab if config.tied else 2 * config.vocab
    position_vectors = 0 if config.rotary else config.positions
    return config.width * (config.layers * (attention_vectors + mlp_vectors) + token_vectors + position_vectors)
