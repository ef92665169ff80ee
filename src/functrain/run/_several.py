"""A run folder for a one-shot method that makes several models from one original."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain import parallel
from functrain._files import read_json, write_json
from functrain.errors import InputError
from functrain.io._card import Card, card_with_run, write_card
from functrain.io._sharing import CARD
from functrain.losses import Batch
from functrain.models import Bundle
from functrain.run import _folder as folder
from functrain.run._config import RunConfig, write_config
from functrain.run._export import Exporter, Measure
from functrain.run._memory import peak_memory
from functrain.run._one_shot import Evaluator, checked_config, checksum_of_weights, remove_blocks, write_last_report
from functrain.run._stages import SUMMARY, Stopped, blocks_folder

log = logging.getLogger("functrain")

_NAME = re.compile(r"\w[\w.+-]*")
_TAKEN = re.compile(r"model|checkpoints|.*\.(gguf|jsonl?|html|md|modelfile)", re.IGNORECASE)


def one_shot_each(
    bundle: Bundle,
    change: Callable[[Bundle, Path, list[str]], Mapping[str, Bundle]],
    names: Sequence[str],
    *,
    out: str | Path,
    config: RunConfig | Mapping[str, Any] | None = None,
    evaluate: Measure | None = None,
    assess: Measure | None = None,
    sample: Batch | None = None,
    export_dtypes: Mapping[str, str] | None = None,
    allow_dequantized: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Do what `one_shot` does for several models, which become `NAME.gguf` or `NAME/` in the run folder `out`.

    `change(bundle, folder, missing)` gets those of the `names` whose files are still to be made, and returns a model
    for each, as `passes.run_each` does. `export_dtypes` may give each name an `export_dtype`. `one_shot` explains
    `config`, `evaluate`, `assess`, `sample`, `allow_dequantized` and `progress`.

    The summary has each model's figures and verdict under `files`. If a model cannot be made or stored, the others are
    still written, and its error is under `failed`. The run is then not `finished`, and the same call tries it again.

    >>> unchanged = lambda bundle, folder, missing: dict.fromkeys(missing, bundle)
    >>> one_shot_each(ft.load("tiny-llama"), unchanged, ["a", "b"], out="run", progress=False)["files"]["b"]["verdict"]
    'sound'
    """
    out = Path(out)
    _require_file_names(names)
    dtypes = {name: (export_dtypes or {}).get(name) for name in names}
    evaluator = Evaluator(evaluate, sample, progress)
    with folder.exclusive(out):
        config = checked_config(out, config, bundle)
        summary = _summary_of_whole_files(out, dtypes)
        missing = [name for name in names if name not in summary["files"]]
        if not missing and summary["finished"]:
            log.info("%s has finished already.", out)
        if missing:
            with folder.claimed(out, config):
                write_config(out, config, 0)
                summary["before"] = summary["before"] or evaluator.measured(bundle, "the original model", None)
                try:
                    models = change(bundle, blocks_folder(out), missing)
                except Stopped:
                    return {"finished": False, "steps": 0}

            summary |= {"finished": False, "failed": {}}
            parallel.once(write_json)(out / SUMMARY, summary)
            for name in missing:
                exporter = Exporter(out, config, dtypes[name], allow_dequantized, progress, name)
                try:
                    summary = _with_file(summary, models[name], exporter, evaluator, assess)
                except InputError as error:
                    summary["failed"][name] = str(error)
                # The summary is saved after each file, so that a run that is killed now keeps the files that it has.
                parallel.once(write_json)(out / SUMMARY, summary | peak_memory())
                if name in summary["files"]:
                    parallel.once(shutil.rmtree)(blocks_folder(out) / name, ignore_errors=True)
            summary |= peak_memory()

        summary["files"] = {name: summary["files"][name] for name in names if name in summary["files"]}
        summary["finished"] = not summary["failed"]
        _write_card(out, Card.of(bundle), config, summary)
        parallel.once(write_json)(out / SUMMARY, summary)
        if summary["finished"]:
            remove_blocks(out)
        write_last_report(out, progress)
        return parallel.once(read_json)(out / SUMMARY)


def _require_file_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not names:
        raise InputError(f"`names` is {names!r}. It must list the models to make.")
    for name in names:
        if not _NAME.fullmatch(name) or _TAKEN.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a model of a run. Use letters, digits and dashes, as in small-q4_0."
            )
        if sum(other.casefold() == name.casefold() for other in names) > 1:  # Some file systems ignore case.
            raise InputError(f"Two models would be called {name}.")


@parallel.once
def _summary_of_whole_files(out: Path, dtypes: Mapping[str, str | None]) -> dict[str, Any]:
    """Return the run's summary so far, with only those files that are unchanged and in the type asked for."""
    summary: dict[str, Any] = {"finished": False, "steps": 0, "tokens": 0, "before": {}, "files": {}}
    if (out / SUMMARY).exists():
        summary |= read_json(out / SUMMARY)
    whole = {}
    for name, figures in summary["files"].items():
        if name not in dtypes or figures["export_dtype"] != dtypes[name]:
            continue
        if figures["checksum"] == checksum_of_weights(out, name):
            whole[name] = figures
        else:
            log.info("%s has changed since the run wrote it, so it is made again.", out / figures["file"])
    return summary | {"files": whole, "failed": {}}


def _with_file(
    summary: Mapping[str, Any], model: Bundle, exporter: Exporter, evaluator: Evaluator, assess: Measure | None
) -> dict[str, Any]:
    """Write one model, and return the summary with its figures."""
    name = exporter.name
    figures = evaluator.measured_change(model, name, exporter.dtype, summary["before"])
    figures |= {key: summary[key] for key in ("steps", "tokens", "before")}
    figures = exporter.hand_back(model, figures, evaluate=evaluator.evaluation, assess=assess)
    of_run = {key: figures.pop(key) for key in ("steps", "tokens", "before")}
    figures = {"file": exporter.file_of(model), **figures, "export_dtype": exporter.dtype}
    figures["checksum"] = checksum_of_weights(exporter.out, name)
    return {**summary, **of_run, "files": summary["files"] | {name: figures}}


@parallel.once
def _write_card(out: Path, original: Card, config: RunConfig, summary: Mapping[str, Any]) -> None:
    """Write the run's card, which lists its files."""
    files = list(summary["files"].values())
    if not files:
        return
    before = summary["before"]
    figures = {
        "base model": config.options.get("model"),
        "parameters before": before["parameters"],
        "held-out loss before": before.get("eval/loss"),
    }
    options = {name: value for name, value in config.options.items() if name not in config.adjustable}
    card = card_with_run(original, config.command, options, figures, [_row_on_card(file) for file in files])
    has_gguf = any(file["file"].endswith(".gguf") for file in files)
    write_card(out / CARD, card, gguf=has_gguf, edited=out / CARD)


def _row_on_card(file: Mapping[str, Any]) -> dict[str, str]:
    def shown(name: str, form: str) -> str:
        return "" if file.get(name) is None else format(file[name], form)

    return {
        "File": f"[`{file['file']}`](./{file['file']})",
        "MB": f"{file['bytes'] / 1e6:,.2f}",
        "KL from the base model, held-out": shown("kl", ".4f"),
        "Same top token, held-out": shown("top1_agreement", ".1%"),
        "KL, general text": shown("general_kl", ".4f"),
        "Verdict": file.get("verdict_message", file["verdict"]),
    }
