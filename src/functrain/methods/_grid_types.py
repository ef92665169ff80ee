"""The types of an MLX folder, and the choice among a user's own grids."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from functrain.errors import InputError
from functrain.io._described import is_own
from functrain.io._own_weights import stored_bytes
from functrain.io._storable import packing_obstacle
from functrain.losses import Batch
from functrain.methods._gguf_types import in_megabytes
from functrain.methods._knapsack import cheapest
from functrain.methods._server_types import folder_bytes, padded_for_servers, require_grids, types_by_matrix
from functrain.methods._types import DTYPE_OF_FLOAT_TYPE, ChosenTypes, kept_types
from functrain.methods._weighing import Weighing
from functrain.models import Bundle
from functrain.models._bundle import STORED_TYPES
from functrain.passes._quantize import usual_group_size
from functrain.quant import FORMATS, Grid
from functrain.quant._grid_bytes import row_bytes
from functrain.quant._table import quantizers_named
from functrain.sparse._pattern import is_sparse

_HEADER_BYTES_BESIDE_A_NAME = 128  # A tensor's entry in the header of a safetensors file takes less.


def choose_mlx_types(bundle: Bundle, format: str, keep_precision: Mapping[str, str], dtype: str) -> ChosenTypes:
    """Give each matrix `format`, the embedding and the head too, unless `keep_precision` names another type for it."""
    types = types_by_matrix(bundle.model, format, keep_precision, with_tables=True)
    padded = padded_for_servers(bundle if is_own(bundle) else replace(bundle, carried={}), types.values())
    require_grids(padded, types)
    group_size = usual_group_size(padded.model, padded.params)
    stacks = {name: quantizers_named(type, group_size) for name, type in types.items()}
    if not is_own(bundle) and (obstacle := packing_obstacle(padded, stacks, gguf=False)):
        raise InputError(f"This model cannot be an MLX folder: {obstacle}. Use another format.")
    return ChosenTypes(types, dtype, folder_bytes(padded, types, dtype))


def choose_among_grids(
    bundle: Bundle,
    grids: Sequence[Grid],
    max_size: int | None,
    keep_precision: Mapping[str, str],
    dtype: str,
    windows: Sequence[Batch],
    weighing: Weighing,
) -> ChosenTypes:
    """Give each matrix of the blocks one of a user's `grids`, so that they add the least KL within `max_size`."""
    grid_of = _by_name(grids, max_size, keep_precision)
    bundle = padded_for_servers(bundle, grids)
    candidates = _candidates(bundle, grid_of, keep_precision)
    float_bytes = STORED_TYPES[dtype].itemsize
    weights = {name: bundle.params[f"{name}.weight"] for name in candidates}
    sizes = [
        [len(weights[name]) * row_bytes(grid, weights[name].shape[1]) for grid in options]
        for name, options in candidates.items()
    ]
    fixed_size = stored_bytes(bundle, float_bytes) - sum(weight.numel() * float_bytes for weight in weights.values())

    has_choice = any(len(options) > 1 for options in candidates.values())
    places = [0] * len(candidates)
    if max_size is not None:
        header_size = sum(len(name) + _HEADER_BYTES_BESIDE_A_NAME for name in (*bundle.params, *bundle.carried))
        least_size = header_size + fixed_size + sum(map(min, sizes))
        if least_size > max_size:
            raise InputError(f"On these grids the model takes {in_megabytes(least_size)}, which is above `max_size`.")
        if has_choice:
            costs = weighing.costs(bundle, [(name,) for name in candidates], list(candidates.values()), windows)
            places = cheapest(sizes, costs, max_size - header_size - fixed_size)

    types = {name: options[place].number for (name, options), place in zip(candidates.items(), places, strict=True)}
    size = fixed_size + sum(options[place] for options, place in zip(sizes, places, strict=True))
    return ChosenTypes(types, dtype, size, is_guess=has_choice and not windows, grids=tuple(grids))


def _by_name(grids: Sequence[Grid], max_size: int | None, keep_precision: Mapping[str, str]) -> dict[str, Grid]:
    """Check the request, and return the grids by their names, which are in lower case as those of all types are."""
    if not isinstance(grids, Sequence) or not grids or not all(isinstance(grid, Grid) for grid in grids):
        raise InputError(f"`format` must be a name, a `quant.Grid` or a list of grids, and not {grids!r}.")
    grid_of = {grid.number.lower(): grid for grid in grids}
    if len(grid_of) < len(grids) or grid_of.keys() & {*FORMATS, *DTYPE_OF_FLOAT_TYPE}:
        raise InputError(f"Each grid needs a name that no other grid or format has. These have: {', '.join(grid_of)}.")
    if len(grids) > 1 and max_size is None:
        raise InputError("A list of grids needs a `max_size`, within which each matrix gets one of them.")
    types = [*grid_of, *DTYPE_OF_FLOAT_TYPE]
    for type in keep_precision.values():
        if type not in types:
            raise InputError(f"`keep_precision` has {type!r}, and this format goes with: {', '.join(types)}.")
    return grid_of


def _candidates(
    bundle: Bundle, grid_of: Mapping[str, Grid], keep_precision: Mapping[str, str]
) -> dict[str, list[Grid]]:
    """Return the grids that each matrix may get. A table gets one only if `keep_precision` names it."""
    model = bundle.model
    names = model.overlayable
    candidates = {}
    for name, kept in zip(names, kept_types([(name,) for name in names], keep_precision), strict=True):
        if kept in DTYPE_OF_FLOAT_TYPE or (name in model.tables and not kept):
            continue
        grids = [grid_of[kept]] if kept else list(grid_of.values())
        width, sparse = bundle.params[f"{name}.weight"].shape[1], is_sparse(bundle.masks, name)
        candidates[name] = [grid for grid in grids if not grid.obstacle(width, sparse)]
        if not candidates[name]:
            raise InputError(f"{name} {grids[0].obstacle(width, sparse)}.")
    return candidates
