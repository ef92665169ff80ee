"""The models that a run hands back: their files, their cards, and their figures as they are stored."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeAlias

from functrain import io, parallel, quant
from functrain._files import write_files
from functrain.io._card import rewrite_card, with_run
from functrain.io._described import is_own
from functrain.io._gguf.shape import quantizers_of
from functrain.io._gguf.write import narrowed_leaves
from functrain.io._own_weights import exact_leaves, with_adapters_folded
from functrain.io._sharing import LICENCES
from functrain.models import Bundle
from functrain.models._bundle import STORED_TYPES
from functrain.progress import phase
from functrain.quant._folding import folded, weight_quantizers
from functrain.run._config import RunConfig
from functrain.run._figures import count_parameters, file_bytes
from functrain.run._verdict import verdict_on
from functrain.tree import Params

log = logging.getLogger("functrain")

Measure: TypeAlias = Callable[[Bundle], Mapping[str, Any]]

_ON_THE_CARD = {
    "loss_as_stored": "{rows} loss as stored",
    "exact_match": "exactly right answers, {rows}",
    "bytes": "bytes as stored",
    "stored_parameters": "parameters as stored",
    "kl": "KL from the base model, {rows}",
    "top1_agreement": "same top token, {rows}",
    "general_kl": "KL from the base model, general text",
    "general_top1_agreement": "same top token, general text",
}


@dataclass(frozen=True)
class Exporter:
    """An exporter writes a run's models. Each method takes the run's `summary` as far as it is known."""

    out: Path
    config: RunConfig
    dtype: str | None
    allow_dequantized: bool
    progress: bool
    name: str = "model"
    """The run's result is written under this name."""

    def file_of(self, bundle: Bundle) -> str:
        """Return the name of the file or folder that holds this result."""
        return f"{self.name}.gguf" if is_gguf(bundle) else self.name

    def write(self, name: str, bundle: Bundle, summary: Mapping[str, Any]) -> Path:
        """Write the model as `name` in the run folder, and return its path."""
        if name == self.name and is_gguf(bundle):  # the run's folder stands in for the model's
            licences = {
                file: content for file, content in bundle.files.items() if any(fnmatch(file, glob) for glob in LICENCES)
            }
            parallel.once(write_files)(self.out, licences)
            name = self.file_of(bundle)
        with phase(f"Writing {name}", visible=self.progress, routine=name == "best"):
            carded = self.with_card(bundle, summary)
            io.save(self.out / name, carded, dtype=self.dtype, overwrite=True, allow_dequantized=self.allow_dequantized)
        return self.out / name

    def hand_back(
        self,
        bundle: Bundle,
        summary: Mapping[str, Any],
        *,
        evaluate: Measure,
        assess: Measure | None,
        evaluated: bool = True,
        untrained: Callable[[Bundle], Bundle] | None = None,
    ) -> dict[str, Any]:
        """Write the run's result, and return the summary with the figures of that file and the verdict on it.

        `evaluated` says that the summary's figures were measured on these very weights. If it is false, the weights are
        evaluated again. `untrained` is passed only if training has learnt nothing, and gives the model to write.
        """
        stored, evaluation = self._as_stored(bundle, summary, evaluate, evaluated)
        if evaluated and self._rounding_undoes_training(bundle, summary, evaluation):
            log.info(f"Rounding to {bundle.stored_dtype} would undo some of the training, so the result is in float32.")
            wider = replace(self, dtype="float32")
            return wider.hand_back(bundle, summary, evaluate=evaluate, assess=assess, untrained=untrained)

        summary = dict(summary)
        if "eval/loss" in evaluation and (stored is not bundle or not evaluated):
            summary["loss_as_stored"] = evaluation["eval/loss"]
        if "eval/exact_match" in evaluation:
            summary |= _exact_answers(evaluation)
            summary["before"] = summary["before"] | _exact_answers(summary["before"])
        result = untrained(bundle) if untrained else bundle
        summary["bytes"] = file_bytes(self.write(self.name, result, summary))
        if assess:  # after the export, so that a failure here loses no model
            with phase("Comparing with the original", visible=self.progress):
                assessed = dict(assess(stored))
            summary |= assessed | {"before": summary["before"] | assessed.get("before", {})}
        judged_loss = "loss_as_stored" if evaluated and "loss_as_stored" in summary else "eval/loss"
        summary |= verdict_on(summary, learnt_nothing=untrained is not None, judged_loss=judged_loss).as_figures()
        folder = self.out if is_gguf(result) else self.out / self.name
        parallel.once(rewrite_card)(folder, self.with_card(result, summary))
        return summary

    def with_card(self, bundle: Bundle, summary: Mapping[str, Any]) -> Bundle:
        """Return the model with this run added to its card."""
        before = summary["before"]
        rows = "validation" if "not_held_out" in summary else "held-out"
        figures: dict[str, Any] = {"base model": self.config.options.get("model"), "stage": summary.get("stage")}
        figures["steps"] = summary.get("best_step", summary["steps"])
        if figures["steps"] == summary["steps"]:
            figures["tokens"] = summary["tokens"]
        figures |= {"parameters before": before["parameters"], "parameters": count_parameters(bundle)}
        if "eval/loss" in summary:
            figures |= {f"{rows} loss before": before.get("eval/loss"), f"{rows} loss": summary["eval/loss"]}
        if "verdict" in summary:
            summary = {"loss_as_stored": summary.get("eval/loss"), **summary}
            figures |= {label.format(rows=rows): summary.get(name) for name, label in _ON_THE_CARD.items()}
            figures["verdict"] = summary.get("verdict_message")
        options = {name: value for name, value in self.config.options.items() if name not in self.config.adjustable}
        return with_run(bundle, self.config.command, options, figures)

    def _as_stored(
        self, bundle: Bundle, summary: Mapping[str, Any], evaluate: Measure, evaluated: bool
    ) -> tuple[Bundle, Mapping[str, Any]]:
        """Return the model with its weights rounded as its file has them, and its evaluation."""
        dtype = self.dtype or bundle.stored_dtype
        stored, is_rounded = (bundle, False) if dtype == "float32" else _rounded(bundle, dtype)
        if evaluated and not is_rounded:
            return stored, summary
        with phase("Evaluating the weights as stored", visible=self.progress):
            return stored, evaluate(stored)

    def _rounding_undoes_training(
        self, bundle: Bundle, summary: Mapping[str, Any], as_stored: Mapping[str, Any]
    ) -> bool:
        """Tell whether to export in float32, because rounding to 16 bits would lose too much of what training gained.

        The answer is always no if the user named the type, or if the model is a GGUF file, whose size must not change.
        """
        is_default = self.dtype is None or (self.dtype != "float32" and "export_dtype" in self.config.derived)
        if not is_default or not summary["steps"] or is_gguf(bundle) or not summary["before"].get("eval/loss"):
            return False
        before, trained, stored = (figures["eval/loss"] for figures in (summary["before"], summary, as_stored))
        learnt = before - trained
        lost = stored - trained
        return bool(learnt > 0 and lost > max(1e-3, learnt / 10))


def is_gguf(bundle: Bundle) -> bool:
    """Tell whether a run hands this model back as a GGUF file. A user's own stays a folder, whatever its types."""
    return bool(quantizers_of(bundle.model, bundle.params)) and not is_own(bundle)


def _rounded(bundle: Bundle, dtype: str) -> tuple[Bundle, bool]:
    """Return the model with the values that a file in `dtype` has, and whether any leaf was rounded."""
    params, exact = _leaves_to_store(bundle)
    rounded = {name: x if name in exact else x.to(STORED_TYPES[dtype]).to(x.dtype) for name, x in params.items()}
    return replace(bundle, params=rounded), bool(params.keys() - exact)


def _leaves_to_store(bundle: Bundle) -> tuple[Params, set[str]]:
    """Return the leaves as they go into the model's file, and the names of those that it does not round."""
    params = bundle.params
    if is_own(bundle):
        params = with_adapters_folded(bundle).params
        return params, exact_leaves(bundle.model, params)
    _, params = folded(bundle.model, params)  # it is the sum of a weight and its adapter that is rounded
    # A matrix on a quantizer's grid is stored as it is, and GGUF has all but the matrices in F32.
    exact = {*quant.step_names(params), *(f"{matrix}.weight" for matrix in weight_quantizers(bundle.model, params))}
    exact |= set(bundle.model.constants)
    if is_gguf(bundle):
        exact |= params.keys() - narrowed_leaves(bundle)
    return params, exact


def _exact_answers(evaluation: Mapping[str, Any]) -> dict[str, Any]:
    if "eval/exact_match" not in evaluation:
        return {}
    share = evaluation["eval/exact_match"]
    return {"exact_match": share, "exact_answers": round(share * evaluation["eval/windows"])}
