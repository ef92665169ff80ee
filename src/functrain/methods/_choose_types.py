"""The choice of a type for each matrix, from a format or a size."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from functrain.errors import InputError
from functrain.io._gguf.shape import shaped
from functrain.io._gguf.write import usual_dtype
from functrain.losses import Batch
from functrain.methods._gguf_types import choose_gguf_types, in_megabytes
from functrain.methods._grid_types import choose_among_grids, choose_mlx_types
from functrain.methods._llama_cpp_types import MIXTURES, canonical
from functrain.methods._server_types import choose_server_types
from functrain.methods._types import DTYPE_OF_FLOAT_TYPE, ChosenTypes
from functrain.methods._weighing import Weighing
from functrain.models import Bundle
from functrain.quant import FORMATS, Grid, format_names
from functrain.quant._folding import without_overlays

Target: TypeAlias = str | Grid | int | tuple[str | None, int | None] | ChosenTypes
"""One of several files is asked for by a format, a largest size in bytes, a pair of both, or its chosen types."""


def choose_types(
    bundle: Bundle,
    format: str | Grid | Sequence[Grid] | None = None,
    *,
    max_size: int | None = None,
    keep_precision: Mapping[str, str] | None = None,
    dtype: str | None = None,
    windows: Sequence[Batch] = (),
    progress: bool = False,
) -> ChosenTypes:
    """Choose the type of each matrix, and work out the size of the result.

    `format` is one of llama.cpp's, a server's or MLX's from `quant.FORMATS`. By default it is the best GGUF type of 4
    bits that the model's widths allow. It may also be a `quant.Grid` of yours, or a list of them to choose among.

    With `max_size`, in bytes, the matrices get the GGUF types that add the least KL within that size. If `format` is
    one of llama.cpp's mixed precisions, such as `Q4_K_M`, the same search runs, limited to the size of the file that
    llama.cpp would write. The first few `windows` measure how much each matrix matters. Without windows, the choice is
    a guess. A name such as `Q2_K` means the mixed precision in capitals, and the single type in lower case.

    `keep_precision` maps globs of matrices to their own types, or to f16, bf16 or f32. `dtype` is the type of a matrix
    that is not quantized.
    """
    return _choose(bundle, format, max_size, keep_precision, dtype, windows, Weighing(progress))


def choose_each(
    bundle: Bundle,
    targets: Sequence[str | int] | Mapping[str, Target],
    *,
    keep_precision: Mapping[str, str] | None = None,
    dtype: str | None = None,
    windows: Sequence[Batch] = (),
    progress: bool = False,
) -> dict[str, ChosenTypes]:
    """Return what `choose_types` gives for each of the `targets`. How much each matrix matters is measured only once.

    A target is a format, or a largest size in bytes. In a list, its name is its text. A mapping gives each target a
    name, and may also hold a `quant.Grid`, a pair of a format and a size, or a `ChosenTypes`, which stays as it is.
    `choose_types` explains `keep_precision`, `dtype`, `windows` and `progress`.

    >>> list(choose_each(ft.load("mini-llama"), ["q4_0", 5_000_000]))
    ['q4_0', '5000000']
    """
    named = _named(targets)
    weighing = Weighing(progress)

    def choose(name: str, windows: Sequence[Batch]) -> ChosenTypes:
        target = named[name]
        if isinstance(target, ChosenTypes):
            return target
        format, max_size = _format_and_size(target)
        try:
            return _choose(bundle, format, max_size, keep_precision, dtype, windows, weighing)
        except InputError as error:
            if len(named) == 1:
                raise
            raise InputError(f"{name} cannot be made. {error}") from None

    # A choice without windows is quick, so every mistake shows before anything is measured.
    chosen = {name: choose(name, ()) for name in named}
    return {name: choose(name, windows) if windows and chosen[name].is_guess else chosen[name] for name in named}


def _named(targets: Sequence[str | int] | Mapping[str, Target]) -> Mapping[str, Target]:
    if isinstance(targets, str) or not targets:
        raise InputError(f"`targets` is {targets!r}. It must list formats or sizes, such as ['q4_0', 80_000_000].")
    if isinstance(targets, Mapping):
        return targets
    names = [str(target) for target in targets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is asked for twice.")
    return dict(zip(names, targets, strict=True))


def _format_and_size(target: str | Grid | int | tuple[str | None, int | None]) -> tuple[str | Grid | None, int | None]:
    if isinstance(target, tuple):
        return target
    return (None, int(target)) if isinstance(target, int | float) else (target, None)


def _choose(
    bundle: Bundle,
    format: str | Grid | Sequence[Grid] | None,
    max_size: int | None,
    keep_precision: Mapping[str, str] | None,
    dtype: str | None,
    windows: Sequence[Batch],
    weighing: Weighing,
) -> ChosenTypes:
    grids: Sequence[Grid] | None = None
    if format is not None and not isinstance(format, str):
        grids = [format] if isinstance(format, Grid) else format
        format = None
    format = format and canonical(format)
    keep_precision = {glob: type.lower() for glob, type in (keep_precision or {}).items()}
    if grids is None:
        _require_known(format, keep_precision)
    dtype = _unquantized_dtype(keep_precision, dtype)
    bundle = without_overlays(bundle)
    bundle.model.require_calibration()

    if grids is not None:
        dtype = dtype or bundle.stored_dtype
        chosen = choose_among_grids(bundle, grids, max_size, keep_precision, dtype, windows, weighing)
    elif format in format_names("server") or format in format_names("mlx"):
        if max_size is not None:
            raise InputError(f"`max_size` chooses among GGUF types, and {format} has one size. Leave one of them out.")
        choose = choose_mlx_types if format in format_names("mlx") else choose_server_types
        chosen = choose(bundle, format, keep_precision, dtype or bundle.stored_dtype)
    else:
        dtype = dtype or usual_dtype(bundle)
        chosen = choose_gguf_types(shaped(bundle), format, max_size, keep_precision, dtype, windows, weighing)

    if not chosen.types:
        raise InputError("No matrix is left to quantize. `functrain export` stores a model as it is.")
    if max_size is not None and chosen.bytes > max_size:
        raise InputError(
            f"In {format} this model takes {in_megabytes(chosen.bytes)}, which is above `max_size`. Without `format`, "
            "each matrix gets a GGUF type that fits."
        )
    return chosen


def _require_known(format: str | None, keep_precision: Mapping[str, str]) -> None:
    formats = [*format_names("llama.cpp"), *MIXTURES, *format_names("server"), *format_names("mlx")]
    if format is not None and format not in formats:
        message = f"No format is called {format!r}. There are: {', '.join(formats)}."
        if format in DTYPE_OF_FLOAT_TYPE:
            message += " `functrain export` writes a GGUF that is not quantized."
        raise InputError(message)

    family = FORMATS[format].family if format in FORMATS else "llama.cpp"
    types = [*format_names(family), *DTYPE_OF_FLOAT_TYPE]
    for type in keep_precision.values():
        if type not in types:
            raise InputError(f"`keep_precision` has {type!r}, and this format goes with: {', '.join(types)}.")


def _unquantized_dtype(keep_precision: Mapping[str, str], dtype: str | None) -> str | None:
    """Return the one float type that `keep_precision` and `dtype` ask for, or None if they ask for none."""
    dtypes = {DTYPE_OF_FLOAT_TYPE[type] for type in keep_precision.values() if type in DTYPE_OF_FLOAT_TYPE}
    if dtype is not None:
        dtypes.add(dtype)
    if len(dtypes) > 1:
        raise InputError(f"The matrices that are not quantized need one type, and not {sorted(dtypes)}.")
    return dtypes.pop() if dtypes else None
