"""The options that name a model, and the loader that they make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import functrain as ft
from functrain import InputError

if TYPE_CHECKING:
    import torch


LEAST_PAGED = 1 << 24
"""A model with more parameters than this stays on disk, wherever the work takes one block at a time."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str
    """A Hub id, a model or run folder, or for fresh weights a config's JSON file or a size such as tiny-llama."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    tokenizer: str | None = None
    """The tokenizer: a Hub id, a folder, or the word bytes for one token per byte. By default the model's own."""
    chat_template: str | None = None
    """Format all records with this chat template: chatml, a Jinja file, the name of another model, or own for this
    model's template."""
    date: str | None = None
    """The day that a chat template takes for today, as in 2030-12-31. By default the day on which the run began."""
    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if there is one, and under torchrun each rank takes its own."""
    dtype: str | None = None
    """The type of matmuls: float32, the default on a CPU, or bfloat16, the default on a GPU that has it."""
    wrap: bool = False
    """Run transformers' own code for the model, even where functrain's faster decoder computes it."""
    seed: int = 0
    """Fixes fresh weights, the order of the data and every other draw."""

    @property
    def loader(self) -> Loader:
        """The loader of --model. Each group that extends this one adds its own settings."""
        return Loader(
            model=self.model,
            revision=self.revision,
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            day=self.date,
            device=self.device,
            dtype=self.dtype,
            wrap=self.wrap,
            seed=self.seed,
        )


@dataclass(frozen=True, kw_only=True)
class ShardOptions(ModelOptions):
    """These belong to every command that runs under torchrun."""

    shard: bool = False
    """Under torchrun, split the weights and the optimizer's state over the ranks, and gather a block at a time."""

    @property
    def loader(self) -> Loader:
        return replace(super().loader, shard=self.shard)


@dataclass(frozen=True, kw_only=True)
class RestoreOptions(ModelOptions):
    modelopt_restore_path: str | None = None
    """A state file of NVIDIA's Model Optimizer, whose weights and masks replace those of --model."""

    @property
    def loader(self) -> Loader:
        return replace(super().loader, state_file=self.modelopt_restore_path)


@dataclass(frozen=True, kw_only=True)
class Loader:
    """Where a model comes from, and how it is to run. Each method's `how` goes to `ft.load`."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    day: str | None = None
    device: str = "auto"
    dtype: str | None = None
    wrap: bool = False
    seed: int = 0
    shard: bool = False
    state_file: str | None = None
    """A file of NVIDIA's Model Optimizer, whose weights replace the model's."""
    dry_run: bool = False
    """Only shapes are loaded."""
    decoder_settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the decoder to set, such as `dropout`."""

    def torch_device(self) -> torch.device:
        """Return this rank's device."""
        import torch

        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        rank_gpu = f"cuda:{ft.parallel.local_rank()}"
        name = {"auto": rank_gpu if gpus else "cpu", "cuda": rank_gpu}.get(self.device, self.device)
        if gpus and ft.parallel.size() > 1 and name != "cpu" and (name != rank_gpu or rank_gpu not in gpus):
            raise InputError(
                f"Each rank needs a GPU of its own, and this node has {len(gpus)}. "
                "Use --device cuda, with no more ranks."
            )
        if name not in ("cpu", *gpus):
            raise InputError(f"--device {self.device} is not available. Use {' or '.join(['cpu', *gpus])}.")
        return torch.device(name)

    def compute_type(self) -> str:
        """Return the name of the type that matmuls run in."""
        import torch

        if self.dtype not in (None, "float32", "bfloat16"):
            reason = "it needs loss scaling, which functrain lacks" if self.dtype == "float16" else "it is unknown"
            raise InputError(f"--dtype {self.dtype} is refused: {reason}. Use bfloat16 or float32.")
        has_bfloat16 = self.torch_device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return self.dtype or ("bfloat16" if has_bfloat16 else "float32")

    def torch_dtype(self) -> torch.dtype | None:
        """Return the model's `dtype`, which is None for float32."""
        import torch

        return torch.bfloat16 if self.compute_type() == "bfloat16" else None

    def load(self, **how: Any) -> ft.Bundle:
        """Return the model on its device, or in a dry run its shapes."""
        dtype = self.torch_dtype()
        if self.dry_run and how.get("weights") != "shapes":
            how["weights"] = "meta"
        if self.wrap:
            how["wrap"] = True
        load = partial(ft.io.load_modelopt, self.state_file) if self.state_file else ft.load
        bundle = load(
            self.model,
            tokenizer=self.tokenizer,
            revision=self.revision,
            key=self.seed,
            device=self.torch_device(),
            shard=self.shard,
            **how,
        )
        require_finite(self.model, bundle)

        settings: dict[str, Any] = {name: value for name, value in self.decoder_settings.items() if value}
        if lacking := [name for name in settings if not hasattr(bundle.model, name)]:
            raise InputError(f"--{lacking[0]} needs functrain's decoder, which lacks {bundle.config['model_type']}.")
        bundle = with_settings(bundle, dtype=dtype, **settings)
        if bundle.tokenizer or (self.chat_template and not self.dry_run):
            bundle = bundle.with_chat_template(self.chat_template, day=_day(self.day))
        return bundle.to("meta") if self.dry_run else bundle

    def load_paged(self, **how: Any) -> ft.Bundle:
        """Load for work that takes one block at a time. A model that is not small then stays on disk."""
        if not self.can_page():
            return self.load(**how)
        bundle = self.load(paged=True, **how)
        return bundle if self.stays_paged(bundle) else in_memory(bundle)

    def load_for_inference(self, **how: Any) -> ft.Bundle:
        """Load the matrices in the compute type, and never hold all of them in a wider one."""
        if self.compute_type() == "float32" or ft.parallel.size() > 1:
            return self.load(**how)
        return in_compute_type(self.load_paged(**how))

    def can_page(self) -> bool:
        return ft.parallel.size() == 1 and not self.shard and not self.state_file

    def stays_paged(self, bundle: ft.Bundle) -> bool:
        return self.can_page() and ft.tree.size(bundle.params) > LEAST_PAGED


def with_settings(bundle: ft.Bundle, **settings: Any) -> ft.Bundle:
    """Set fields of a loaded model, such as `dtype`. Every model that `ft.load` gives is a dataclass."""
    model: Any = bundle.model
    return replace(bundle, model=replace(model, **settings))


def is_fresh(model: str) -> bool:
    """Tell whether this name gives fresh weights."""
    return model.endswith(".json") or (model in ft.models.SIZES and not Path(model).is_dir())


def require_finite(model: str, bundle: ft.Bundle) -> None:
    for name, leaf in bundle.params.items():
        if not (leaf.is_meta or all(end.isfinite() for end in ft.parallel.whole(leaf).aminmax())):
            raise InputError(f"{name} of {model} holds NaN or an infinity. Its file is damaged, or its run diverged.")


def in_memory(bundle: ft.Bundle) -> ft.Bundle:
    if ft.parallel.is_sharded(bundle.params):
        return bundle
    return replace(bundle, params=ft.parallel.whole(bundle.params), masks=ft.parallel.whole(bundle.masks))


def in_compute_type(bundle: ft.Bundle) -> ft.Bundle:
    """Cast the block matrices of a model that is not being trained to the compute type.

    The embedding keeps its type, since it starts the residual stream.
    """
    model = bundle.model
    dtype = getattr(model, "dtype", None)
    if not dtype:
        return in_memory(bundle)
    plain = {f"{name}.weight" for name in model.in_blocks if not model.overlays.active(bundle.params, name)}
    params = {name: leaf.to(dtype) if name in plain else leaf for name, leaf in bundle.params.items()}
    return in_memory(replace(bundle, params=params))


def _day(given: str | None) -> date | None:
    try:
        return date.fromisoformat(given) if given else None
    except ValueError:
        raise InputError(f"--date {given} is not a day. Write it as in 2030-12-31.") from None
