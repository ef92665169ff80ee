"""A run folder for a method that takes no training steps."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from functrain import parallel
from functrain._files import read_json, write_json
from functrain.errors import InputError
from functrain.io._hub import RUN_GGUF
from functrain.losses import Batch
from functrain.models import Bundle
from functrain.progress import phase
from functrain.run import _folder as folder
from functrain.run._config import CONFIG, RunConfig, check_folder, holds_run, read_config, write_config
from functrain.run._export import Exporter, Measure
from functrain.run._figures import model_figures, prefixed
from functrain.run._identity import identified, require_storable
from functrain.run._memory import peak_memory
from functrain.run._report import report as write_report
from functrain.run._stages import SUMMARY, Stopped, blocks_folder
from functrain.run._verdict import divergence

log = logging.getLogger("functrain")


def one_shot(
    bundle: Bundle,
    change: Callable[[Bundle, Path], Bundle],
    *,
    out: str | Path,
    config: RunConfig | Mapping[str, Any] | None = None,
    evaluate: Measure | None = None,
    assess: Measure | None = None,
    sample: Batch | None = None,
    facts: Mapping[str, Any] | None = None,
    export_dtype: str | None = None,
    allow_dequantized: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Write `change(bundle, folder)` as the model of the run folder `out`, and return the run's summary.

    `change` keeps its finished blocks in `folder`, so that a stopped run resumes. It may raise `Stopped`, and the
    summary then says that the run is not `finished`. A finished run keeps no blocks, and the same call only reads its
    summary.

    `evaluate(bundle)` runs before and after, and the model is timed on a row of the batch `sample`. `facts` is read
    after the change. `config`, `assess`, `export_dtype` and `allow_dequantized` are as in `fit`.

    >>> unchanged = lambda bundle, folder: ft.passes.run(bundle, [], [], folder=folder, progress=False)
    >>> one_shot(ft.load("tiny-llama"), unchanged, out="run", progress=False)["verdict"]
    'sound'
    """
    out = Path(out)
    evaluator = Evaluator(evaluate, sample, progress)
    with folder.exclusive(out):
        config = checked_config(out, config, bundle)
        summary = _finished_summary(out, config)
        if summary:
            log.info("%s has finished already.", out)
        else:
            with folder.claimed(out, config):
                _begin(out, config)
                before = evaluator.measured(bundle, "the original model", export_dtype)
                try:
                    bundle = change(bundle, blocks_folder(out))
                except Stopped:
                    return {"finished": False, "steps": 0}
                figures = evaluator.measured_change(bundle, "the changed model", export_dtype, before)
            summary = {"finished": True, "steps": 0, "tokens": 0, **(facts or {}), **figures, "before": before}
            exporter = Exporter(out, config, export_dtype, allow_dequantized, progress)
            summary = exporter.hand_back(bundle, summary, evaluate=evaluator.evaluation, assess=assess) | peak_memory()
            summary["checksum"] = checksum_of_weights(out)
            parallel.once(write_json)(out / SUMMARY, summary)
        remove_blocks(out)
        write_last_report(out, progress)
        return parallel.once(read_json)(out / SUMMARY)


@dataclass(frozen=True)
class Evaluator:
    """An evaluator measures the models of a run with no steps."""

    evaluate: Measure | None
    sample: Batch | None
    progress: bool

    def evaluation(self, model: Bundle) -> dict[str, Any]:
        return prefixed(self.evaluate(model)) if self.evaluate else {}

    def measured(self, model: Bundle, label: str, dtype: str | None) -> dict[str, Any]:
        """Return the model's evaluation, its latency, and its sizes in `dtype`."""
        with phase(f"Evaluating {label}", visible=self.progress):
            return self.evaluation(model) | model_figures(model, self.sample, dtype)

    def measured_change(
        self, model: Bundle, label: str, dtype: str | None, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return what `measured` does, and raise if the change has left the model unusable."""
        figures = self.measured(model, label, dtype)
        if divergence(before, figures, None, None):
            raise InputError("The changed model's loss is not finite, so it is not written. Remove less.")
        return figures


def checked_config(out: Path, config: RunConfig | Mapping[str, Any] | None, original: Bundle) -> RunConfig:
    """Return the config with the original's fingerprints. It raises if the run cannot begin or resume in `out`."""
    config = config if isinstance(config, RunConfig) else RunConfig(config or {})
    fingerprints = identified(original.params, original, "original model")
    config = replace(config, fingerprints={**config.fingerprints, **fingerprints})
    parallel.require_same(config.fingerprints, "data or weights")
    check_folder(out, config)
    require_storable(original, allow_dequantized=True)  # the change may give it another format
    return config


@parallel.once
def _finished_summary(out: Path, config: RunConfig) -> dict[str, Any] | None:
    """Return the summary if the run has already written the model that is asked for, and otherwise None."""
    if not (holds_run(out) and (out / SUMMARY).exists() and ((out / "model").exists() or (out / RUN_GGUF).exists())):
        return None
    summary = read_json(out / SUMMARY)
    stored_as = read_config(out / CONFIG)["options"].get("export_dtype")
    if not summary.get("finished") or stored_as != config.options.get("export_dtype"):
        return None
    if "checksum" in summary and summary["checksum"] != checksum_of_weights(out):
        log.info("The model in %s has changed since the run wrote it, so it is made again.", out)
        return None
    return summary


@parallel.once
def checksum_of_weights(out: Path, name: str = "model") -> str:
    digest = hashlib.sha256()
    for file in sorted([*out.glob(f"{name}.gguf"), *out.glob(f"{name}/*.safetensors")]):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


@parallel.once
def _begin(out: Path, config: RunConfig) -> None:
    (out / SUMMARY).unlink(missing_ok=True)  # it would describe another file than the one to come
    write_config(out, config, 0)


@parallel.once
def remove_blocks(out: Path) -> None:
    shutil.rmtree(blocks_folder(out), ignore_errors=True)
    if (out / "checkpoints").is_dir() and not any((out / "checkpoints").iterdir()):
        (out / "checkpoints").rmdir()


@parallel.once
def write_last_report(out: Path, progress: bool) -> None:
    with phase("Writing the report", visible=progress):
        write_report(out)
