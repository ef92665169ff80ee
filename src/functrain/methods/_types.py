"""Which type each matrix gets."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from functrain import axes, parallel, quant, tree
from functrain.axes import kind_of
from functrain.errors import InputError
from functrain.io._gguf.architecture import allows_widths_by_layer
from functrain.io._gguf.shape import shaped
from functrain.io._gguf.write import FLOAT_TYPES, Entry, entries, header_bytes, usual_dtype
from functrain.losses import Batch
from functrain.methods._knapsack import cheapest
from functrain.methods._llama_cpp_types import MIXTURES, llama_cpps_type
from functrain.methods._sensitivity import relative_error, sensitivities
from functrain.models import Bundle
from functrain.models._bundle import STORED_TYPES
from functrain.models._decoder.config import fresh_sizes
from functrain.models._decoder.export import padded_masks, to_hf
from functrain.models._decoder.families.connectome import MODEL_TYPE
from functrain.models._decoder.weights import stored_tensors
from functrain.models._overlay import matching
from functrain.passes._quantize import usual_group_size
from functrain.quant._blocks import TYPES, require_type, types_for
from functrain.quant._format import SERVER_FORMATS, stack_named
from functrain.sparse._pattern import is_sparse

FORMATS = (*TYPES, *MIXTURES, *SERVER_FORMATS)
"""llama.cpp's types, its mixtures, and the formats for servers."""

_FOUR_BITS = ("q4_k", "iq4_nl", "q4_0")  # the best first
_DTYPE_OF = {short: dtype for dtype, short in FLOAT_TYPES.items()}
_WEIGHED_TOKENS = 4096
_MARLIN_TILE = 128


class Plan(NamedTuple):
    """What `plan` returns."""

    types: dict[str, str]
    """For each matrix that is quantized."""
    dtype: str
    """Of the other matrices."""
    bytes: int
    """The size of the GGUF file, or of a server format's weights without their header."""

    is_guess: bool = False
    """Whether the types should be chosen again with windows."""

    @property
    def is_gguf(self) -> bool:
        return not SERVER_FORMATS.keys() & self.types.values()


def plan(
    bundle: Bundle,
    format: str | None = None,
    *,
    max_size: int | None = None,
    keep_precision: Mapping[str, str] | None = None,
    dtype: str | None = None,
    windows: Sequence[Batch] = (),
    progress: bool = False,
) -> Plan:
    """The types for a `format` from `FORMATS`: by default the best of 4 bits that the model's widths allow.

    With `max_size`, in bytes, each matrix gets the type that loses least within it. So it does for a mixture such as
    `Q4_K_M`, within the size of llama.cpp's. The first of `windows` tell what matters; without any, that is a guess.
    `keep_precision` maps globs of matrices to their own types, or to f16, bf16 or f32. `dtype` is the type of a matrix
    that is not quantized.
    """
    format, kept = format and format.lower(), {glob: name.lower() for glob, name in (keep_precision or {}).items()}
    if format is not None and format not in FORMATS:
        hint = " `functrain export` writes a GGUF that is not quantized." * (format in _DTYPE_OF)
        raise InputError(f"No format is called {format!r}. There are: {', '.join(FORMATS)}.{hint}")
    known = [*(SERVER_FORMATS if format in SERVER_FORMATS else TYPES), *_DTYPE_OF]
    if unknown := [name for name in kept.values() if name not in known]:
        raise InputError(f"`keep_precision` has {unknown[0]!r}, and this format goes with: {', '.join(known)}.")
    if len(dtypes := {_DTYPE_OF[name] for name in kept.values() if name in _DTYPE_OF} | {dtype} - {None}) > 1:
        raise InputError(f"The matrices that are not quantized need one type, and not {sorted(map(str, dtypes))}.")
    dtype, bundle = dtypes.pop() if dtypes else None, plain(bundle)
    if format not in SERVER_FORMATS:
        found = _for_llama_cpp(shaped(bundle), format, max_size, kept, dtype or usual_dtype(bundle), windows, progress)
    elif max_size is None:
        found = _for_servers(bundle, format, kept, dtype or bundle.stored_dtype)
    else:
        raise InputError(f"`max_size` chooses among GGUF types, and {format} has one size. Leave one of them out.")
    if not found.types:
        raise InputError("No matrix is left to quantize. `functrain export` stores a model as it is.")
    if max_size is not None and found.bytes > max_size:
        raise InputError(
            f"In {format} this model takes {_megabytes(found.bytes)}, which is above `max_size`. Without `format`, "
            "each matrix gets a GGUF type that fits."
        )
    return found


def plain(bundle: Bundle) -> Bundle:
    model, params = quant.unquantized(bundle.decoder, bundle.params)
    return replace(bundle, model=model, params=params, frozen=tuple(name for name in bundle.frozen if name in params))


def padded_for_servers(bundle: Bundle, formats: Collection[str]) -> Bundle:
    """Return the model in the shapes of its Hugging Face folder, so that no later padding shifts a group."""
    model, hf = bundle.decoder, to_hf(bundle.decoder, bundle.params, bundle.masks)
    true_sizes = fresh_sizes(hf.model.config) | hf.widths
    live = hf.masks
    if model.routers and "w8a16" in formats:
        # vLLM runs experts with a scale for each row only in its Marlin kernel, which asserts these widths.
        wider = {
            axis: size + -size % _MARLIN_TILE
            for axis, size in fresh_sizes(hf.model.config).items()
            if kind_of(axis) in ("residual", "mlp")
        }
        hf = to_hf(hf.model, axes.pad(hf.model.axes, hf.params, wider), {})
    size_of = fresh_sizes(hf.model.config)
    live = padded_masks(model, live, true_sizes, size_of)
    return replace(bundle, model=replace(model, config=hf.model.config), params=hf.params, masks=live)


def _kept_types(groups: Sequence[tuple[str, ...]], kept: Mapping[str, str]) -> list[str | None]:
    """For each group of matrices that must share a type, that of the first glob that matches one of them."""
    matching([name for names in groups for name in names], kept)  # which refuses a glob that matches none
    return [
        next((own for glob, own in kept.items() if any(fnmatchcase(n, glob) for n in names)), None) for names in groups
    ]


def _for_servers(bundle: Bundle, format: str, kept: Mapping[str, str], dtype: str) -> Plan:
    model = bundle.decoder
    if model.config.family == MODEL_TYPE or any(x.transposed or x.expert == "all" for x in stored_tensors(model)):
        raise InputError(f"compressed-tensors cannot hold a {model.config.family} model. Use a GGUF format.")
    if model.routers and "w8a8-dynamic" in (format, *kept.values()):
        raise InputError("transformers does not load experts in w8a8-dynamic. Use fp8-dynamic, or w8a16.")
    tables = [(name,) for name in model.overlayable if "." not in name]
    # vLLM fuses the matrices that share an input, so they share a format.
    chosen = dict(zip([*model.matrices, *tables], _kept_types([*model.matrices, *tables], kept), strict=True))
    if odd := [names[0] for names in tables if chosen.pop(names) in SERVER_FORMATS]:
        raise InputError(f"The server formats do not quantize {odd[0]}. Use a GGUF format for that.")
    types = {name: own or format for names, own in chosen.items() for name in names if own not in _DTYPE_OF}
    experts = [block.branches[-1] for block in model.layout if block.branches[-1].router]
    if len({types.get(name) for branch in experts for name in (*branch.readers, branch.writer)}) > 1:
        raise InputError("transformers needs one format for all matrices of the experts. Change `keep_precision`.")
    bundle = padded_for_servers(bundle, types.values())
    params = bundle.params
    group, item = usual_group_size(bundle.decoder, params), STORED_TYPES[dtype].itemsize
    size = tree.size(params) * item
    for name, type in types.items():
        (rows, width), weights = params[f"{name}.weight"].shape, stack_named(type, group)[0]
        assert isinstance(weights, quant.Quantizer)
        if weights.group and width % 32:
            others = ", ".join(
                other for other in SERVER_FORMATS if other not in (type, model.routers and "w8a8-dynamic")
            )
            raise InputError(f"{name} has rows of {width}, and {type} needs a multiple of 32. It can take: {others}.")
        size += rows * (width * weights.bits // 8 - width * item + width // (weights.group or width) * item)
    return Plan(types, dtype, size)


class _Tensor(NamedTuple):
    """Matrices that a GGUF file stores as one, with its entries: a tied embedding may stand there twice."""

    matrices: tuple[str, ...]
    entries: list[Entry]
    sparse: bool
    is_head: bool
    kept: str | None

    @property
    def width(self) -> int:
        return self.entries[0].shape[-1]

    @property
    def possible(self) -> list[str]:
        return types_for(self.width, self.sparse)

    def size(self, type: str) -> int:
        return sum(entry.size(type) for entry in self.entries)

    def choices(self, format: str | None, unquantized: str) -> list[str]:
        type = self.kept or format
        if not self.kept and self.is_head and format:  # llama.cpp too spends more on the head
            type = "q6_k" if "q6_k" in self.possible and format != "q8_0" else "q8_0"
        if type in TYPES:
            require_type(self.matrices[0], type, self.width, self.sparse)
        return [type] if type else self.possible or [unquantized]


def _for_llama_cpp(
    bundle: Bundle,
    format: str | None,
    max_size: int | None,
    kept: Mapping[str, str],
    dtype: str,
    windows: Sequence[Batch],
    progress: bool,
) -> Plan:
    tensors, config = _tensors(bundle, kept), bundle.decoder.config
    fixed = header_bytes(bundle) + sum(entry.size("f32") for entry in entries(bundle) if not entry.matrices)
    if format in TYPES:
        choices = [x.choices(format, FLOAT_TYPES[dtype]) for x in tensors]
    elif format or max_size is not None:
        choices = [x.choices(None, FLOAT_TYPES[dtype]) for x in tensors]
    else:
        best = next(own for own in _FOUR_BITS if all(own in x.possible for x in tensors if x.possible and not x.kept))
        choices = [x.choices(best if x.possible else None, FLOAT_TYPES[dtype]) for x in tensors]
    sizes, places = [list(map(x.size, own)) for x, own in zip(tensors, choices, strict=True)], [0] * len(tensors)
    limits = [] if max_size is None else [max_size]
    if format in MIXTURES:
        theirs = (
            x.size(x.kept or llama_cpps_type(format, x.entries[0].name, x.width, config, x.is_head)) for x in tensors
        )
        limits.append(max(fixed + sum(theirs), fixed + sum(map(min, sizes))))
    if weighed := any(len(own) > 1 for own in choices):
        if fixed + sum(map(min, sizes)) > min(limits):
            raise _too_small(bundle, tensors, [min(own) for own in sizes], fixed, min(limits))
        places = cheapest(sizes, _costs(bundle, tensors, choices, windows, progress), min(limits) - fixed)
    chosen = [(x, own[place]) for x, own, place in zip(tensors, choices, places, strict=True)]
    types = {name: type for x, type in chosen for name in x.matrices if type in TYPES}
    return Plan(types, dtype, fixed + sum(x.size(type) for x, type in chosen), weighed and not windows)


def _tensors(bundle: Bundle, kept: Mapping[str, str]) -> list[_Tensor]:
    stored, head = defaultdict[tuple[str, ...], list[Entry]](list), bundle.decoder.config.head_name
    for entry in entries(bundle):
        if entry.matrices:
            stored[entry.matrices].append(entry)
    return [
        _Tensor(names, stored[names], any(is_sparse(bundle.masks, name) for name in names), names == (head,), type)
        for names, type in zip(stored, _kept_types(list(stored), kept), strict=True)
    ]


def _costs(
    bundle: Bundle, tensors: list[_Tensor], choices: list[list[str]], windows: Sequence[Batch], progress: bool
) -> list[list[float]]:
    """The KL of each choice. Without windows, every weight is taken to matter alike."""
    few = windows[: max(parallel.size(), _WEIGHED_TOKENS // windows[0]["inputs"].numel())] if windows else ()
    worth = sensitivities(bundle.decoder, bundle.params, few, progress) if few else {}

    def cost(name: str, type: str) -> float:
        weight = bundle.params[f"{name}.weight"]
        return (
            worth[name] * relative_error(parallel.whole(weight), type)
            if few
            else weight.numel() / 4 ** TYPES[type].bits
        )

    costs = [
        torch.tensor([sum(cost(name, type) for name in x.matrices) if len(own) > 1 else 0 for type in own])
        for x, own in zip(tensors, choices, strict=True)
    ]
    return [own.tolist() for own in parallel.from_first(costs)]


def _too_small(bundle: Bundle, tensors: list[_Tensor], least: list[int], fixed: int, max_size: int) -> InputError:
    config, in_blocks = bundle.decoder.config, [x for x in tensors if x.entries[0].name.startswith("blk.")]
    others = fixed + sum(size for x, size in zip(tensors, least, strict=True) if x not in in_blocks)
    weights = sum(math.prod(x.entries[0].shape) for x in in_blocks)
    room = (max_size - others) * 8 / TYPES["q4_0"].bits  # the narrower widths may take no smaller type
    reason = f"The smallest GGUF of this model is {_megabytes(fixed + sum(least))}, which is above `max_size`."
    if room < weights / config.layers:
        return InputError(
            f"{reason} `functrain shrink` cannot get there: what is outside the blocks takes {_megabytes(others)}."
        )
    parameters = int(tree.size(bundle.params) - weights + room)
    count = f"{parameters // 10**5 / 10}M" if parameters > 10**7 else parameters
    size = f"--max-parameters {count}" + " --widths-by-layer" * allows_widths_by_layer(config)
    return InputError(f"{reason} First run: functrain shrink --model UNQUANTIZED_MODEL {size} --data self")


def _megabytes(size: int) -> str:
    """Rounded up, so that it is enough."""
    digits = 1 if size >= 10**7 else 3
    return f"{math.ceil(size / 10 ** (6 - digits)) / 10**digits}MB"
