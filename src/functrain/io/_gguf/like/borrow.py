"""`gguf_like` gives a model the layout of a file that llama.cpp's converter wrote."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import gguf

from functrain.errors import InputError
from functrain.io._card import Card
from functrain.io._described import refuse_own
from functrain.io._gguf.header import StoredTensor
from functrain.io._gguf.layout import Entry, Layout, require_all_held
from functrain.io._gguf.like.entries import FLOAT_TENSORS, MismatchError, block_of, traced_entries
from functrain.io._gguf.like.leaves import Leaves, usual_leaves
from functrain.io._gguf.like.settings import ROPE_TENSORS, Settings
from functrain.io._gguf.like.tokens import require_same_vocabulary
from functrain.io._gguf.read import header_of
from functrain.io._load import load
from functrain.models import ModuleLM
from functrain.models._bundle import Bundle, model_of

log = logging.getLogger("functrain")


def gguf_like(bundle: Bundle, file: str | Path, *, bases: Iterable[Bundle] = ()) -> Bundle:
    """Return the bundle with the layout and metadata of `file`, which `quantize` and `save` then use for a GGUF file.

    `file` is an F16, BF16 or F32 file that llama.cpp's converter wrote, for this model or for one that it was tuned
    from. Each of its tensors is traced to the model's leaves by its values, and the new file gets the model's own
    values, chat template and stop tokens. It raises if the file is another model's, or if any origin would be a guess.

    Training may have moved the weights too far to be traced. Only then are the `bases` taken, one at a time: these are
    models that this one was tuned from. After them comes the base that the card names, if the Hub's cache has it.
    """
    refuse_own(bundle, "A GGUF file")
    file = Path(file).expanduser()
    architecture, fields, tensors = _opened(file)
    settings = Settings(bundle, architecture, fields)
    copied = _copied(tensors, settings, len(model_of(bundle).blocks))
    to_trace = {name: stored for name, stored in tensors.items() if name not in copied}
    try:
        traced = _traced(bundle, chain(bases, _cached_bases(bundle)), to_trace, architecture, settings)
        require_same_vocabulary(bundle, fields)
        settings.require_same(tensors)
    except MismatchError as mismatch:
        raise InputError(
            f"{file} {mismatch}. It must be the converter's file of this model, or of a model that this one was tuned "
            "from with the same shapes, settings and vocabulary."
        ) from None
    entries = traced | copied
    layout = Layout(architecture, [entries[name] for name in tensors], fields)
    require_all_held(layout, bundle.model, bundle.params)
    return replace(bundle, gguf_layout=layout)


def _opened(file: Path) -> tuple[str, dict[str, gguf.GGUFValue], dict[str, StoredTensor]]:
    """Return the architecture, metadata and tensors of a whole file that is not quantized."""
    fields, tensors = header_of(file)
    parts = fields.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
    if parts and parts.value not in (0, 1):
        raise InputError(f"{file} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")
    architecture = fields.get(gguf.Keys.General.ARCHITECTURE)
    if architecture is None or not isinstance(architecture.value, str):
        raise InputError(f"{file} is damaged: it names no architecture.")
    for name, stored in tensors.items():
        if stored.type_name not in FLOAT_TENSORS:
            raise InputError(
                f"{file} is quantized: it has {name} in {stored.type_name.upper()}. Name the converter's F16, BF16 or "
                "F32 file."
            )
        if not stored.data.size:
            raise InputError(f"{file} is damaged: its tensor {name} is empty.")
    # A joined file says that it has no parts, which the new file need not.
    return architecture.value, {key: field for key, field in fields.items() if not key.startswith("split.")}, tensors


def _copied(tensors: Mapping[str, StoredTensor], settings: Settings, depth: int) -> dict[str, Entry]:
    """Return the entries that hold none of the model's leaves.

    These are RoPE's factors, and the blocks after the last one that predict further tokens. Neither transformers nor
    functrain runs or trains those blocks.
    """
    further = settings.of_file.get("nextn_predict_layers")
    has_further = isinstance(further, int) and settings.of_file.get("block_count") == depth + further
    return {
        name: Entry(name, stored.shape, data=stored)
        for name, stored in tensors.items()
        if name in ROPE_TENSORS or (has_further and (block_of(name) or 0) >= depth)
    }


def _traced(
    bundle: Bundle, bases: Iterable[Bundle], tensors: Mapping[str, StoredTensor], architecture: str, settings: Settings
) -> dict[str, Entry]:
    """Trace the tensors to the model, or else to the first base that fits. An error is about the model itself."""
    if any(leaf.is_meta for leaf in bundle.params.values()):
        raise InputError("A GGUF file's tensors are traced by their values, and this model has only shapes.")
    leaves = Leaves(bundle)
    usual = usual_leaves(bundle.model, architecture)
    factors = settings.possible_factors()
    try:
        return traced_entries(tensors, leaves, leaves, usual, factors)
    except MismatchError:
        for base in bases:
            base_leaves = Leaves(base)
            if base_leaves.shapes != leaves.shapes:
                continue
            try:
                entries = traced_entries(tensors, base_leaves, leaves, usual, factors)
            except MismatchError:
                continue
            log.info("The GGUF file's tensors were traced through the model that this one was tuned from.")
            return entries
        raise


def _cached_bases(bundle: Bundle) -> Iterator[Bundle]:
    from huggingface_hub import try_to_load_from_cache

    for repository in Card.of(bundle).base_models:
        config = try_to_load_from_cache(repository, "config.json")
        if not isinstance(config, str):
            continue
        try:
            yield load(Path(config).parent, wrap=isinstance(bundle.model, ModuleLM), paged=True)
        except InputError as error:  # The cache may have only some of its files.
            log.debug(f"The base {repository} cannot be used: {error}")
