"""From the shared options to a model, a text and probes."""

from __future__ import annotations

import logging
import math
import runpy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import functrain as ft
from functrain import InputError
from functrain_recipes.common.options import ModelOptions, RunOptions, SourceOptions, TextOptions, TrainOptions

if TYPE_CHECKING:
    import torch
from functrain_recipes.common.spellings import weighted

log = logging.getLogger("functrain")

LEAST_PAGED = 1 << 24  # parameters
SAMPLED, SAMPLED_TO_EVALUATE = "self.jsonl", "self-eval.jsonl"  # in a run folder


def choose_device(options: ModelOptions) -> tuple[torch.device, str]:
    """The device, and the name of the compute type."""
    import torch

    if options.dtype not in (None, "float32", "bfloat16"):
        reason = "it needs loss scaling, which functrain lacks" if options.dtype == "float16" else "it is unknown"
        raise InputError(f"--dtype {options.dtype} is refused: {reason}. Use bfloat16 or float32.")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    own = f"cuda:{ft.parallel.local_rank()}"
    name = {"auto": own if gpus else "cpu", "cuda": own}.get(options.device, options.device)
    if gpus and ft.parallel.size() > 1 and name != "cpu" and (name != own or own not in gpus):
        raise InputError(
            f"Each rank needs a GPU of its own, and this node has {len(gpus)}. Use --device cuda, with no more ranks."
        )
    if name not in ("cpu", *gpus):
        raise InputError(f"--device {options.device} is not available. Use {' or '.join(['cpu', *gpus])}.")
    has_bfloat16 = name != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.device(name), options.dtype or ("bfloat16" if has_bfloat16 else "float32")


def load_model(options: ModelOptions, **how: Any) -> ft.Bundle:
    """The model on its device, set to run as the options say; in a dry run, its shapes. `how` goes to `ft.load`."""
    import torch

    device, dtype = choose_device(options)
    if getattr(options, "dry_run", False):
        how |= {"weights": "shapes" if how.get("weights") == "shapes" else "meta"}
    state_file = getattr(options, "modelopt_restore_path", None)
    load = partial(ft.io.load_modelopt, state_file) if state_file else ft.load
    bundle = load(
        options.model,
        tokenizer=options.tokenizer,
        revision=getattr(options, "commit", None) or options.revision,
        key=options.seed,
        device=device,
        shard=getattr(options, "shard", False),
        **how,
    )
    _require_finite(options.model, bundle)
    settings: dict[str, Any] = {name: getattr(options, name, None) for name in ("dropout", "remat", "compile")}
    settings = {name: value for name, value in settings.items() if value}
    if settings and not isinstance(bundle.model, ft.models.Decoder):
        raise InputError(f"--{min(settings)} needs functrain's decoder, which lacks {bundle.config['model_type']}.")
    model = replace(bundle.model, dtype=torch.bfloat16 if dtype == "bfloat16" else None, **settings)
    bundle = replace(bundle, model=model)
    if bundle.tokenizer or (options.chat_template and not getattr(options, "dry_run", False)):
        bundle = bundle.with_chat_template(options.chat_template, day=_day(options.date))
    return bundle.to("meta") if getattr(options, "dry_run", False) else bundle


def _require_finite(model: str, bundle: ft.Bundle) -> None:
    for name, leaf in bundle.params.items():
        if not (leaf.is_meta or all(end.isfinite() for end in ft.parallel.whole(leaf).aminmax())):
            raise InputError(f"{name} of {model} holds NaN or an infinity. Its file is damaged, or its run diverged.")


def load_paged(options: ModelOptions, **how: Any) -> ft.Bundle:
    """For work that takes a block at a time. A model that is not small then stays on disk."""
    if not can_page(options):
        return load_model(options, **how)
    bundle = load_model(options, paged=True, **how)
    return bundle if stays_paged(options, bundle) else in_memory(bundle)


def stays_paged(options: object, bundle: ft.Bundle) -> bool:
    return can_page(options) and ft.tree.size(bundle.params) > LEAST_PAGED


def can_page(options: object) -> bool:
    whole = getattr(options, "shard", False) or getattr(options, "modelopt_restore_path", None)
    return ft.parallel.size() == 1 and not whole


def in_memory(bundle: ft.Bundle) -> ft.Bundle:
    if ft.parallel.is_sharded(bundle.params):
        return bundle
    return replace(bundle, params=ft.parallel.whole(bundle.params), masks=ft.parallel.whole(bundle.masks))


def load_for_inference(options: ModelOptions, **how: Any) -> ft.Bundle:
    """With its matrices in the compute type, and never all in a wider one."""
    if choose_device(options)[1] == "float32" or ft.parallel.size() > 1:
        return load_model(options, **how)
    return in_compute_type(load_paged(options, **how))


def in_compute_type(bundle: ft.Bundle) -> ft.Bundle:
    """For a model that is not trained. The embedding, which starts the residual stream, keeps its type."""
    if not isinstance(model := bundle.model, ft.models.Decoder) or not model.dtype:
        return in_memory(bundle)
    plain = {f"{x}.weight" for x in model.in_blocks if not model.overlays.active(bundle.params, x)}
    params = {name: leaf.to(model.dtype) if name in plain else leaf for name, leaf in bundle.params.items()}
    return in_memory(replace(bundle, params=params))


def _day(given: str | None) -> date | None:
    try:
        return date.fromisoformat(given) if given else None
    except ValueError:
        raise InputError(f"--date {given} is not a day. Write it as in 2030-12-31.") from None


def saved_model(options: RunOptions, base: ft.Bundle) -> ft.Bundle:
    """The result of the run's newest stage, from its checkpoint, which unlike an export is exact."""
    device, folder = choose_device(options)[0], ft.run.best_checkpoint(options.out)
    return base.at(ft.load_checkpoint(folder, device=device, shard=options.shard, model_only=True).state)


def is_fresh(model: str) -> bool:
    """Whether this name gives fresh weights."""
    return model.endswith(".json") or (model in ft.models.SIZES and not Path(model).is_dir())


def load_teacher(options: TrainOptions, student: ft.Bundle) -> ft.Bundle | None:
    """Call it before training starts, since training overwrites the student's weights."""

    if options.teacher is None:
        return None
    if options.teacher == "self":
        stored = getattr(options, "init_from", None) or not is_fresh(options.model)
        if not stored or getattr(options, "init_method", None) == "dense":
            log.warning("--teacher self is the model as loaded, and that has fresh weights.")
        narrow = in_compute_type(student)
        copies = {name: x.clone() for name, x in narrow.params.items() if x is student.params.get(name)}
        return replace(narrow, params=narrow.params | copies)
    if is_fresh(options.teacher):
        raise InputError(f"--teacher {options.teacher} would have fresh weights. Name a trained model, or self.")
    teacher = ft.load(options.teacher, wrap=True, device=choose_device(options)[0], shard=options.shard)
    _require_finite(options.teacher, teacher)
    if teacher.tokenizer and student.tokenizer and not ft.io.same_tokens(teacher.tokenizer, student.tokenizer):
        raise InputError(
            f"The teacher {options.teacher} has another tokenizer than the model, so their ids mean different "
            "things. Name a teacher with the same tokenizer, or self."
        )
    if (teacher.model.positions or math.inf) < (options.length or 0):
        raise InputError(f"--length is {options.length}, and the teacher has {teacher.model.positions} positions.")
    return in_compute_type(replace(teacher, model=replace(teacher.model, dtype=student.model.dtype)))


def choose_length(options: TextOptions, bundle: ft.Bundle, usual: int) -> int:
    """Return --length, or else the command's `usual` length, raised until the records fit."""
    from functrain_recipes.common.records import fitting_length  # that module imports this one

    positions = bundle.model.positions
    if options.length and positions and options.length > positions:
        raise InputError(f"--length is {options.length}, and the model has {positions} positions. Lower it.")
    if options.length:
        return options.length
    usual = min(usual, positions or usual)
    if isinstance(options, RunOptions) and ft.run.first_options(options.out).get("length") == usual:
        return usual  # a run keeps the length that it began with
    # Short records do not lower it, since text may be read beside them.
    return max(usual, fitting_length(options, bundle) or 0)


def is_own(data: str | None) -> bool:
    """Whether this names text that the model samples. A path that exists is literal."""
    return data is not None and weighted(data)[0] == "self" and not Path("self").exists()


def evaluates_on_own_text(options: RunOptions) -> bool:
    return is_own(options.eval_data or options.data)


def mixed(options: RunOptions, data: ft.data.Data, bundle: ft.Bundle, length: int, **settings: Any) -> ft.data.Data:
    """`data`, which is that of --data, with the sources of --mix. `settings` go to `prepare`."""
    if not options.mix:
        return data
    settings |= {"length": length, "seed": options.seed, "vocab": bundle.model.vocab, "eval_windows": 0}
    others = [ft.data.prepare(text, bundle.tokenizer, batch_size=1, **settings) for text in mixed_texts(options)]
    return ft.data.mix([data, *others], weights_of(options))


def mixed_texts(options: RunOptions) -> list[ft.data.Text]:
    """The options that name columns are for the first source, since the others may be of any kind."""
    texts = []
    for source in options.mix:
        if is_own(source):
            texts.append(ft.data.Text(Path(options.out, SAMPLED)))
        else:
            text = ft.data.Text(weighted(source)[0], streaming=options.streaming, encoding=options.encoding)
            texts.append(_without_eval_files(options, text))
    return texts


def weights_of(options: RunOptions) -> list[float] | None:
    """Of all sources. None if none has one."""
    given = [weighted(source)[1] for source in (options.data, *options.mix)]
    return None if {*given} == {None} else [1 if weight is None else weight for weight in given]


def write_own_text(options: RunOptions, bundle: ft.Bundle, length: int, rows: int, *, anew: bool = False) -> None:
    """Sample `rows` rows for --data self, and others to hold out. A run keeps them, unless it needs them `anew`."""
    from functrain_recipes.common.training import held_out_rows  # that module imports this one

    counts = {}
    if any(map(is_own, (options.data, *options.mix))):
        counts[SAMPLED] = rows + 1  # a training row ends with the first token of the next
    if evaluates_on_own_text(options):
        counts[SAMPLED_TO_EVALUATE] = held_out_rows(options, length)
    for name, count in counts.items():
        file = Path(options.out, name)
        if not anew and ft.run.first_options(options.out) and ft.parallel.once(Path.exists)(file):
            continue
        log.info(f"The model samples {count:,} rows of {length} tokens, which are kept in {file}.")
        key = ft.random.fold_in(ft.random.key(options.seed), name)
        ft.data.write_own_text(bundle, file, count, length, key=key)


def eval_windows(
    options: TextOptions, base: ft.Bundle, count: int | None, size: int | None, seed: int
) -> Iterable[ft.losses.Batch]:
    """Those of `eval` and `compare`."""
    size, length, own = eval_shape(options, base, count, size)
    if own:
        return ft.data.own_windows(base, own, length, key=seed, batch_size=size, progress=True)
    if ft.data.holds_records(text := text_of(options), ft.data.EVAL_SPLITS):  # also beside a column of text
        records = ft.data.read_records(text, ft.data.EVAL_SPLITS, on_disk=True)
        records, tokenizer = records if count is None else records[:count], ft.io.tokenizer_of(base)
        return ft.data.tokenize_records(records, tokenizer, length=length, vocab=base.model.vocab).batches(size)
    return ft.data.windows(text, base.tokenizer, length=length, limit=count, batch_size=size, vocab=base.model.vocab)


def eval_shape(options: TextOptions, base: ft.Bundle, count: int | None, size: int | None) -> tuple[int, int, int]:
    """Of `eval_windows`: the rows of a batch, their length, and how many the model writes itself."""
    length = choose_length(options, base, 512)
    return size or max(1, 1024 // length), length, (count or 16) * is_own(options.data)


def text_of(options: SourceOptions) -> ft.data.Text:
    """The data of --data. For a run, that is without the files of --eval-data."""
    if not isinstance(options, RunOptions):
        return _named_text(options, options.data)
    if is_own(options.data):
        return ft.data.Text(Path(options.out, SAMPLED))
    text = _named_text(options, weighted(options.data)[0])
    return _without_eval_files(options, text)


def _without_eval_files(options: RunOptions, text: ft.data.Text) -> ft.data.Text:
    evaluation = None if evaluates_on_own_text(options) else eval_text_of(options)
    return text.apart_from(evaluation) if evaluation else text


def _named_text(options: SourceOptions, path: str) -> ft.data.Text:
    where = _pairs("--where", "COLUMN=VALUE", options.where)
    settings = (options.text_column, options.data_config, options.split, where, options.streaming, options.encoding)
    revision = getattr(options, "data_commit", None) or options.data_revision
    return ft.data.Text(path, *settings, _pairs("--columns", "FIELD=COLUMN", options.columns), revision)


def _pairs(flag: str, form: str, words: Sequence[str]) -> dict[str, str]:
    if malformed := [word for word in words if "=" not in word]:
        raise InputError(f"{flag} takes {form}, and was given {malformed[0]!r}.")
    if len(found := dict(word.split("=", 1) for word in words)) < len(words):
        raise InputError(f"{flag} names a {form.partition('=')[0].lower()} twice. Give each one value.")
    return found


def eval_text_of(options: RunOptions) -> ft.data.Text | None:
    """The data to evaluate on. None means a held-out part of --data, also if --eval-data names the same files."""
    if evaluates_on_own_text(options):
        return ft.data.Text(Path(options.out, SAMPLED_TO_EVALUATE))
    if options.eval_data and is_own(options.data):  # the options for reading text then apply to the other file
        settings = ft.data.Text(Path(options.out, SAMPLED), options.text_column, encoding=options.encoding)
        return settings.beside(options.eval_data, options.eval_split)
    if not (options.eval_data or options.eval_split):
        return None
    text = _named_text(options, weighted(options.data)[0])
    if options.eval_data in (None, text.path):
        evaluation = replace(text, split=options.eval_split)
    else:
        evaluation = text.beside(str(options.eval_data), options.eval_split)
    return None if text.is_same_as(evaluation) else evaluation


def load_probes(options: TrainOptions, bundle: ft.Bundle | None = None) -> dict[str, ft.Probe]:
    """The probes of `--probes`, each with its interval."""
    probes = {}
    for entry in (entry for word in options.probes for entry in word.split(",") if entry):
        name, at, interval = entry.rpartition("@") if "@" in entry else (entry, "", "")
        if at and not interval.isdecimal():
            raise InputError(f"--probes {entry}: after @ comes the interval in steps, as in sharpness@50.")
        if ".py:" in name:
            file, _, name = name.rpartition(":")
            probe = _users_probe(Path(file), name)
        elif (name := name.replace("-", "_")) == "expert_load" and not bundle:
            continue
        else:
            own = {"model": bundle.decoder} if bundle and name == "expert_load" else _settings(name, options)
            probe = ft.probes.by_name(name, **own)
        probes[name] = (
            probe.every(int(interval)) if at else probe if probe.interval > 1 else probe.every(options.probe_every)
        )
    return probes


def _settings(name: str, options: TrainOptions) -> dict[str, Any]:
    if name == "adam_sharpness":
        if options.optimizer.replace("_", "-") not in ("adamw", "adam", "averaged-adamw", "schedule-free"):
            raise InputError("The adam_sharpness probe needs --optimizer adamw or adam. Use sharpness instead.")
        return {"b2": options.beta2}
    if name == "gradient_noise":
        if options.batch_size < 2:
            raise InputError("The gradient_noise probe compares rows, so it needs a --batch-size of at least 2.")
        return {"rows": min(options.micro_batch_size or 1, options.batch_size // 2)}
    return {}


def defined_in(flag: str, file: Path, name: str) -> object:
    """What the user's Python `file` calls `name`, or None."""
    if not file.is_file():
        raise InputError(f"{flag}: there is no file {file}.")
    return runpy.run_path(str(file)).get(name)


def _users_probe(file: Path, name: str) -> ft.Probe:
    found = defined_in("--probes", file, name)
    if not isinstance(found, ft.Probe):
        raise InputError(f"{file} defines no probe {name!r}. Put @functrain.probes.probe on a function of the view.")
    return found
