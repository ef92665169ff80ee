"""From a command line to a recipe's options, and from a user's mistake to one message and exit status 2."""

import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TextIO, TypeVar, cast, get_args, get_origin, get_type_hints

import tyro

import functrain as ft
from functrain import InputError
from functrain_recipes.common.help import print_help
from functrain_recipes.common.messages import FlagFormatter, TextOnly, explained, in_one_line
from functrain_recipes.common.spellings import Spellings, launched_ranks, respelled, value_of, weighted

Options = TypeVar("Options")

_WORDS = ("prompt", "prompts", "system", "add_tokens")  # the options that are users' text, and no paths
_JOINED = ("--mix", "--where", "--columns", "--keep-precision", "--lora-matrices", "--prompts")
_LARGEST = 10**15
_BEFORE_THE_OPTION = {"repair": False, "keep_best": False, "train_template_rows": False, "allow_dequantized": True}
"""What a stored run did, if it began before these options existed. Its checkpoints fit no other value."""


@dataclass(frozen=True)
class Range:
    """An annotation that limits a number; `high` itself is allowed only if `closed`."""

    low: float
    high: float = math.inf
    closed: bool = False

    def check(self, flag: str, value: float) -> None:
        if not (self.low <= value < self.high or (self.closed and value == self.high)):
            upper = "" if self.high == math.inf else f" and {'at most' if self.closed else 'below'} {self.high}"
            raise InputError(f"{flag} is {value}. It must be at least {self.low}{upper}.")


@dataclass(frozen=True)
class Command(Generic[Options]):
    name: str
    options: type[Options]
    main: Callable[[Options], object]
    aliases: Spellings = field(default_factory=dict)
    """Other spellings of flags, with hyphens; underscores then work too."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rewrite: Callable[[list[str]], list[str]] = list
    """A last change to the words, for a script of your own."""
    example: str = ""
    """Its arguments, for `--help`."""

    def run(self, arguments: Sequence[str] | None = None) -> None:
        arguments = sys.argv[1:] if arguments is None else arguments
        if {"-h", "--help"} & set(arguments):
            print_help(self.name, self.options, self.example, {k: v for k, v in self.aliases.items() if type(v) is str})
            return
        out, err = (cast(TextIO, TextOnly(stream)) for stream in (sys.stdout, sys.stderr))
        logger, handler = logging.getLogger("functrain"), logging.StreamHandler(err)
        handler.setFormatter(FlagFormatter(self._hints))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with self._among_ranks():
                options = _pinned(_dated(with_cache_dir(self.parse(arguments))))
                flags = {"--" + name.replace("_", "-"): value for name, value in vars(options).items()}
                ft.parallel.require_same({"the command": self.name, **flags, "--device": None}, "options")
                with _locked(options), redirect_stdout(io.StringIO() if ft.parallel.rank() else out):
                    self.main(options)
        except Exception as error:
            if (message := explained(error, self._hints)) is None:
                raise
            err.write(f"functrain {self.name}: {message}\n")  # in one write, since ranks share the stream
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        finally:
            logger.removeHandler(handler)

    @contextmanager
    def _among_ranks(self) -> Iterator[None]:
        """Under torchrun, join the other ranks before the options are parsed, so that all hear of a mistake."""
        if launched_ranks() == 1:
            yield
            return
        with ft.parallel.joined():
            if "shard" not in self._hints:
                raise InputError("This command is one process. Run it without torchrun.")
            yield

    def parse(self, arguments: Sequence[str]) -> Options:
        """Later sources win: the defaults, `--config`, `--preset`, then the other flags."""
        words, start = self.rewrite(respelled(self.aliases, [*self._normalized(arguments)])), dict[str, Any]()
        words = _with_lists_joined(words, mixes="mix" in self._hints)
        if "config" in self._hints:
            start |= self._implied_by(value_of(words, "--out") or getattr(self.options, "out", ""))
        if "config" in self._hints and (file := value_of(words, "--config")):
            start |= self._saved_options(Path(_at_home(file)), words)
        start |= self.presets.get(value_of(words, "--preset") or "", {})
        with in_one_line(self.name):
            default = self.options(**start) if start else tyro.MISSING_NONPROP
            options: Options = tyro.cli(self.options, args=words, prog=f"functrain {self.name}", default=default)
        for name, hint in self._hints.items():
            _require_sane(flag := "--" + name.replace("_", "-"), value := getattr(options, name))
            for limit in _ranges(hint) if value is not None else ():
                limit.check(flag, value)
        homes = {name: _at_home(value) for name, value in vars(options).items() if name not in _WORDS}
        return replace(options, **homes)  # type: ignore[type-var]

    @property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.options, include_extras=True)

    def _normalized(self, arguments: Sequence[str]) -> Iterator[str]:
        """Each flag under its one name, apart from its value, and `--switch False` as `--no-switch`."""
        switches = {"--" + name.replace("_", "-") for name, hint in self._hints.items() if hint is bool}
        words = list(arguments)
        while words:
            word = words.pop(0)
            if not word.startswith("--") or " " in word.partition("=")[0]:
                yield word
                continue
            flag, equals, value = word.partition("=")
            flag, truth = flag.replace("_", "-"), (value if equals else next(iter(words), "")).lower()
            flag = usual if isinstance(usual := self.aliases.get(flag), str) else flag
            if flag in switches and truth in ("true", "false"):
                words = words if equals else words[1:]
                yield flag if truth == "true" else f"--no-{flag[2:]}"
            elif equals and not value.startswith("-"):
                yield from (flag, value)
            else:
                yield flag + equals + value

    def _implied_by(self, out: str) -> dict[str, Any]:
        """The options that the run in `out` lacks, since it began before they existed."""
        try:
            saved = ft.run.read_config(file) if (file := Path(_at_home(out), "config.json")).is_file() else None
        except (InputError, OSError):  # it is no run, which the command will say
            saved = None
        if not saved or saved["command"] != self.name:
            return {}
        began_with = saved["options"].keys() - set(saved.get("added", ()))
        return {name: x for name, x in _BEFORE_THE_OPTION.items() if name in self._hints and name not in began_with}

    def _saved_options(self, file: Path, words: Sequence[str]) -> dict[str, Any]:
        file = file / "config.json" if file.is_dir() else file
        saved = ft.run.read_config(file)
        options, command = saved["options"], saved.get("command")
        if command != self.name:
            raise InputError(f"{file} belongs to {f'functrain {command}' if command else 'a script'}.")
        if unknown := options.keys() - self._hints.keys():
            raise InputError(f"{file} has the option {min(unknown)!r}, which this command lacks.")
        for name in ("probes", "optimizer"):
            if ".py:" in str(options.get(name)) and f"--{name}" not in words:
                raise InputError(
                    f"{file} names code to run, {options[name]}. If you trust it, repeat it after --{name}."
                )
        # What was derived is derived again, so that it follows a new --steps. A variant must not push over its source.
        dropped = set(saved.get("derived", ())) - set(ft.run.edited_options(saved))
        dropped |= {"config", "preset", "stop_at", "dry_run", "push_to_hub", "mode", "ranks", "commit", "data_commit"}
        for name in (name for name in options if name not in dropped and not _fits(options[name], self._hints[name])):
            raise InputError(f"{file} has {name} = {json.dumps(options[name])[:80]}, which that option cannot be.")
        options |= {"out": str(file.parent)} if file.with_name("metrics.jsonl").exists() else {}  # it may have moved
        options = {name: x for name, x in _BEFORE_THE_OPTION.items() if name in self._hints} | options
        return {k: tuple(v) if isinstance(v, list) else v for k, v in options.items() if k not in dropped}


def _locked(options: Any) -> AbstractContextManager[None]:
    """A command holds its run folder from the start, since it may write there long before its first step."""
    writes_a_run = hasattr(options, "dry_run") and not options.dry_run
    return ft.run.locked(options.out) if writes_a_run else nullcontext()


def _with_lists_joined(words: list[str], mixes: bool) -> list[str]:
    """Of two equal flags the later would win, and each of these must count. `--data a b` is `--data a --mix b`."""
    kept, lists, flag, values = list[str](), dict[str, list[str]](), "", 0
    for word in words:
        flag, values = (word, 0) if word.startswith("-") else (flag, values + 1)
        if flag in _JOINED or (mixes and flag == "--data" and values > 1):
            lists.setdefault("--mix" if flag == "--data" else flag, []).extend([word] * bool(values))
        else:
            kept.append(word)
    return [*kept, *(word for flag, own in lists.items() for word in (flag, *own))]


def with_cache_dir(options: Any) -> Any:
    """Call it before anything imports huggingface_hub, which reads its folders once."""
    if folder := getattr(options, "cache_dir", None):
        os.environ["HF_HUB_CACHE"] = os.environ["HF_DATASETS_CACHE"] = _at_home(str(folder))
    return options


def _dated(options: Any) -> Any:
    """A run keeps its first day, so that a chat template which prints the date gives the same data after midnight."""
    if not {"date", "preset"} <= vars(options).keys() or options.date:
        return options
    first = ft.run.first_options(options.out)
    begun = first.get("date")
    if begun is None and first:  # it began before there was such an option
        begun = ft.run.read_config(Path(options.out, "config.json"))["options"].get("date")
    return replace(options, date=begun or ft.parallel.once(date.today)().isoformat())


def _pinned(options: Any) -> Any:
    """A run keeps the commits that it began with, whatever their branches have become."""
    if "commit" not in vars(options):
        return options
    first, data = ft.run.first_options(options.out), weighted(options.data)[0]

    def commit(name: str, what: str, resolve: Callable[[], str | None]) -> str | None:
        same = name in first and first.get(what) == getattr(options, what)
        return first[name] if same else None if options.dry_run else ft.parallel.once(resolve)()

    def of_data() -> str | None:
        on_hub = ft.data.Text(data, config=options.data_config, split=options.split).is_on_hub
        return ft.io.commit_of(data, options.data_revision, dataset=True) if on_hub else None

    of_model = partial(ft.io.commit_of, options.model, options.revision)
    return replace(
        options, commit=commit("commit", "model", of_model), data_commit=commit("data_commit", "data", of_data)
    )


def _at_home(value: Any) -> Any:
    """A shell leaves the ~ of `--out=~/run` as it is."""
    if isinstance(value, tuple):
        return tuple(map(_at_home, value))
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value  # noqa: PTH111


def _require_sane(flag: str, value: Any) -> None:
    for each in value if isinstance(value, tuple) else (value,):
        if isinstance(each, int | float) and flag != "--seed" and _LARGEST <= abs(each) != math.inf:
            raise InputError(f"{flag} is {each}, which is beyond any run. It must be below {_LARGEST:.0e}.")
        if flag[2:].replace("-", "_") in _WORDS and each and re.search("[\ud800-\udfff]", each):
            raise InputError(f"{flag} holds bytes that are not text in this terminal's encoding.")


def _fits(value: Any, hint: Any) -> bool:
    """Whether a value from JSON is of an option's type."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in inner
    if origin is tuple:
        return isinstance(value, list) and all(_fits(each, inner[0]) for each in value)
    if origin is not None:  # a union, or a type with annotations
        return any(_fits(value, own) for own in inner[: 1 if origin is Annotated else None])
    return type(value) is hint or (hint is float and type(value) is int)


def _ranges(hint: Any) -> list[Range]:
    return [hint] if isinstance(hint, Range) else [limit for inner in get_args(hint) for limit in _ranges(inner)]
