"""The types of a GGUF file. Where a size leaves a choice, they are those that add the least KL."""

import logging
import math
from collections.abc import Mapping, Sequence

from functrain import tree
from functrain.errors import InputError
from functrain.io._gguf.architecture import allows_widths_by_layer
from functrain.io._gguf.shape import shaped
from functrain.io._gguf.write import FLOAT_TYPES, description_of, layout_of
from functrain.losses import Batch
from functrain.methods._gguf_candidates import Candidates, candidates_for
from functrain.methods._knapsack import cheapest
from functrain.methods._llama_cpp_types import MIXED_PRECISIONS, llama_cpps_types
from functrain.methods._types import ChosenTypes
from functrain.methods._weighing import Weighing
from functrain.models import Bundle, Decoder
from functrain.models._bundle import model_of
from functrain.quant import Quantizer
from functrain.quant._block_types import FORMAT_OF_TYPE, SUPER_BLOCK, TYPE_OF_FORMAT, TYPES, require_type
from functrain.quant._blocks import block_quantizer

log = logging.getLogger("functrain")


def choose_gguf_types(
    bundle: Bundle,
    format: str | None,
    max_size: int | None,
    keep_precision: Mapping[str, str],
    dtype: str,
    windows: Sequence[Batch],
    weighing: Weighing,
) -> ChosenTypes:
    """Do the work of `choose_types` for a model that has the shapes of its GGUF file."""
    float_type = FLOAT_TYPES[dtype]
    candidates = _candidates(bundle, format, max_size, keep_precision, float_type)
    tensors = candidates.tensors

    has_choice = any(len(types) > 1 for types in candidates.types)
    places = [0] * len(tensors)
    if has_choice:
        limits = [] if max_size is None else [max_size]
        if format in MIXED_PRECISIONS:
            limits.append(_size_of_mixture(candidates, format, float_type))
        limit = min(limits)
        if candidates.least_size > limit:
            raise _too_small(candidates, limit)
        sizes = [list(map(tensor.size, types)) for tensor, types in zip(tensors, candidates.types, strict=True)]
        costs = weighing.costs(candidates.bundle, [tensor.matrices for tensor in tensors], candidates.types, windows)
        places = cheapest(sizes, costs, limit - candidates.fixed_size)

    formats: dict[str, str] = {}
    size = candidates.fixed_size
    for tensor, types, place in zip(tensors, candidates.types, places, strict=True):
        type = types[place]
        size += tensor.size(type)
        if type in TYPES:
            formats |= dict.fromkeys(tensor.matrices, FORMAT_OF_TYPE[type])
    return ChosenTypes(formats, dtype, size, is_guess=has_choice and not windows)


def shaped_for(bundle: Bundle, formats: Mapping[str, str]) -> Bundle:
    """Return the model with the shapes of its file, in which its matrices have the `formats` that were chosen."""
    bundle = shaped(bundle)
    spans = {f"{name}.weight": TYPES[TYPE_OF_FORMAT[format]].span for name, format in formats.items()}
    if all(bundle.params[leaf].shape[1] % span == 0 for leaf, span in spans.items()):
        return bundle
    padded = shaped(bundle, SUPER_BLOCK)
    growth = tree.size(padded.params) / tree.size(bundle.params) - 1
    log.info(f"These types need widths that are multiples of {SUPER_BLOCK}, so zeros add {growth:.0%} to the weights.")
    return padded


def gguf_schemes(bundle: Bundle, formats: Mapping[str, str]) -> dict[str, str | Quantizer]:
    """Return the `formats` of a `shaped` model, with a quantizer in place of each whose columns the file reorders."""
    columns = {name: entry.columns for entry in layout_of(bundle).entries for name in entry.modules}
    return {
        name: block_quantizer(TYPE_OF_FORMAT[format], columns[name]) if columns.get(name) else format
        for name, format in formats.items()
    }


def _candidates(
    bundle: Bundle, format: str | None, max_size: int | None, keep_precision: Mapping[str, str], float_type: str
) -> Candidates:
    """Return the candidates of the model as it is, or of the model padded for super-blocks.

    It is padded if a type that was named, or `max_size`, needs that. But padding must give a smaller file than the next
    finer type that needs none.
    """
    request = (format, max_size is not None, keep_precision, float_type)
    candidates = candidates_for(bundle, *request)
    is_too_large = format is None and max_size is not None and candidates.least_size > max_size
    has_odd_widths = any(tensor.width % SUPER_BLOCK for tensor in candidates.tensors)
    if has_odd_widths and (is_too_large or not candidates.all_fit):
        padded = candidates_for(shaped(bundle, SUPER_BLOCK), *request)
        if padded.all_fit and padded.least_size < candidates.least_size:
            return padded
    for tensor, (type, *_) in zip(candidates.tensors, candidates.types, strict=True):
        if type in TYPES:
            require_type(tensor.matrices[0], type, tensor.width, tensor.is_sparse)
    return candidates


def _size_of_mixture(candidates: Candidates, mixed_precision: str, float_type: str) -> int:
    """Return the size of llama.cpp's file, with the types that the user has fixed, or our least if that is larger."""
    layout = candidates.layout
    kept = {
        entry.name: types[0]
        for tensor, types in zip(candidates.tensors, candidates.types, strict=True)
        for entry in tensor.entries
        if tensor.kept_type
    }
    types = llama_cpps_types(mixed_precision, layout, float_type)
    size = sum(entry.size(kept.get(entry.name, type)) for entry, type in zip(layout.entries, types, strict=True))
    size += candidates.header_size
    size -= sum(len(key) + len(text) for key, text in description_of(candidates.bundle, layout).items())

    is_sparse = any(tensor.is_sparse for tensor in candidates.tensors)
    if size < candidates.least_size and is_sparse and not TYPES[MIXED_PRECISIONS[mixed_precision]].has_zero:
        raise InputError(
            f"This model is sparse, and the types that are small enough for {mixed_precision} have no zero. Its "
            f"smallest GGUF is {in_megabytes(candidates.least_size)}, which `max_size` can ask for."
        )
    return max(size, candidates.least_size)


def _too_small(candidates: Candidates, max_size: int) -> InputError:
    """Return the error for a size that no types reach. It says how far `shrink` would have to cut the model."""
    bundle, tensors = candidates.bundle, candidates.tensors
    model = model_of(bundle)
    reason = f"The smallest GGUF of this model is {in_megabytes(candidates.least_size)}, which is above `max_size`."
    tables = [pair for pair in zip(tensors, candidates.least_sizes, strict=True) if not pair[0].is_in_blocks]
    size_outside_blocks = candidates.fixed_size + sum(size for _, size in tables)
    weights_in_blocks = sum(tensor.weights for tensor in tensors if tensor.is_in_blocks)
    # After a cut, the widths may allow no smaller type than q4_0.
    weights_that_fit = (max_size - size_outside_blocks) * 8 / TYPES["q4_0"].bits
    weights_in_one_block = weights_in_blocks / len(model.blocks)
    if weights_that_fit < weights_in_one_block:
        return InputError(
            f"{reason} `functrain shrink` cannot get there: what is outside the blocks takes "
            f"{in_megabytes(size_outside_blocks)}."
        )

    # A cut of the stream can take the smaller types from the tables too.
    growth_of_tables = sum(max(0, table.size("q4_0") - size) for table, size in tables)
    weights_that_fit = max(weights_that_fit - growth_of_tables * 8 / TYPES["q4_0"].bits, weights_in_one_block)
    parameters = int(tree.size(bundle.params) - weights_in_blocks + weights_that_fit)
    count = f"{parameters // 10**5 / 10}M" if parameters > 10**7 else str(parameters)
    flags = f"--max-parameters {count}"
    if isinstance(model, Decoder) and allows_widths_by_layer(model.config):
        flags += " --widths-by-layer"
    return InputError(f"{reason} First run: functrain shrink --model UNQUANTIZED_MODEL {flags} --data self")


def in_megabytes(size: int) -> str:
    """Write a size for a message. It is rounded up, so that it is enough when a user gives it as `max_size`."""
    digits = 1 if size >= 10**7 else 3
    return f"{math.ceil(size / 10 ** (6 - digits)) / 10**digits}MB"
