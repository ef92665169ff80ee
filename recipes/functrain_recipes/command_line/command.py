"""A command parses its arguments into a recipe's options, and reports a user's mistake with exit status 2."""

import io
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar, cast

import tyro

import functrain as ft
from functrain import InputError
from functrain_recipes.command_line.help import print_help
from functrain_recipes.command_line.messages import FlagFormatter, TextOnly, explained
from functrain_recipes.command_line.saved_options import implied_by_run, saved_options
from functrain_recipes.command_line.spellings import Spellings, launched_ranks, respelled, value_of
from functrain_recipes.command_line.values import at_home, checked, flag_of, option_types

log = logging.getLogger("functrain")

Options = TypeVar("Options")

_LIST_FLAGS = (
    "--mix",
    "--where",
    "--columns",
    "--format",
    "--max-size",
    "--keep-precision",
    "--lora-matrices",
    "--prompts",
    "--probes",
    "--add-tokens",
)


@dataclass(frozen=True)
class Command(Generic[Options]):
    """A recipe on the command line: the class of its options, its `main`, and other ways to write its flags."""

    name: str
    options: type[Options]
    main: Callable[[Options], object]
    aliases: Spellings = field(default_factory=dict)
    """Other spellings of flags, with hyphens; underscores then work too."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    example: str = ""
    """The arguments of the example that `--help` shows."""

    def run(self, arguments: Sequence[str] | None = None) -> None:
        """Parse the arguments, by default the process's, and call `main`."""
        arguments = sys.argv[1:] if arguments is None else arguments
        if "-h" in arguments or "--help" in arguments:
            print_help(self.name, self.options, self.example, self._renamed_flags)
            return
        with self._reporting(), self._among_ranks():
            options = self.parse(arguments)
            flags = {flag_of(name): getattr(options, name) for name in self._types}
            ft.parallel.require_same({"the command": self.name, **flags, "--device": None}, "options")
            output = TextOnly(sys.stdout) if ft.parallel.rank() == 0 else io.StringIO()
            with redirect_stdout(cast(TextIO, output)):
                self.main(options)

    def parse(self, arguments: Sequence[str]) -> Options:
        """Return the options. Later sources win: the defaults, `--config`, `--preset`, then the other flags."""
        words = respelled(self.aliases, list(self._normalized(arguments)))
        words = _with_lists_joined(words, mixes="mix" in self._types)
        inherited = self._inherited(words)
        default = self.options(**inherited) if inherited else tyro.MISSING_NONPROP
        # tyro prints its own message about a mistake, and exits with status 2. It adds colours only if standard output
        # is a terminal. Without them, the message can go through the filter that spells out control characters.
        with redirect_stdout(io.StringIO()), redirect_stderr(cast(TextIO, TextOnly(sys.stderr))):
            options: Options = tyro.cli(self.options, args=words, prog=f"functrain {self.name}", default=default)
        return checked(options)

    @property
    def _types(self) -> dict[str, Any]:
        return option_types(self.options)

    @property
    def _renamed_flags(self) -> dict[str, str]:
        return {alias: flag for alias, flag in self.aliases.items() if isinstance(flag, str)}

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Show the library's log on standard error, and end a user's mistake with one message and status 2."""
        stderr = cast(TextIO, TextOnly(sys.stderr))
        handler = logging.StreamHandler(stderr)
        handler.setFormatter(FlagFormatter(self._types))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            yield
        except Exception as error:
            message = explained(error, self._types)
            if message is None:
                raise
            stderr.write(f"functrain {self.name}: {message}\n")  # in one write, since ranks share the stream
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        finally:
            log.removeHandler(handler)

    @contextmanager
    def _among_ranks(self) -> Iterator[None]:
        """Under torchrun, join the other ranks before parsing the options, so that every rank learns of a mistake."""
        if launched_ranks() == 1:
            yield
            return
        with ft.parallel.joined():
            if "shard" not in self._types:
                raise InputError("This command is one process. Run it without torchrun.")
            yield

    def _inherited(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the options that take the place of the defaults: from the run folder, --config and --preset."""
        inherited: dict[str, Any] = {}
        if "config" in self._types:
            out = value_of(words, "--out") or getattr(self.options, "out", "")
            inherited |= implied_by_run(Path(at_home(out)), self.name, self._types)
            if config := value_of(words, "--config"):
                inherited |= saved_options(Path(at_home(config)), self.name, self._types, words)
        preset = value_of(words, "--preset") or ""
        return inherited | dict(self.presets.get(preset, {}))

    def _normalized(self, arguments: Sequence[str]) -> Iterator[str]:
        """Yield the arguments in a standard form.

        Each flag gets its usual name, `--flag=value` becomes two words, and `--switch False` becomes `--no-switch`.
        """
        switches = {flag_of(name) for name, hint in self._types.items() if hint is bool}
        words = list(arguments)
        while words:
            word = words.pop(0)
            flag, equals, value = word.partition("=")
            if not flag.startswith("--") or " " in flag:
                yield word
                continue
            flag = flag.replace("_", "-")
            flag = self._renamed_flags.get(flag, flag)
            truth = (value if equals else next(iter(words), "")).lower()
            if flag in switches and truth in ("true", "false"):
                if not equals:
                    words.pop(0)
                yield flag if truth == "true" else f"--no-{flag[2:]}"
            elif equals and not value.startswith("-"):
                yield from (flag, value)
            else:
                yield flag + equals + value


def _with_lists_joined(words: list[str], mixes: bool) -> list[str]:
    """Merge the repeats of each flag that takes a list, since tyro would keep only the last.

    In a command that `mixes` sources, `--data a b` becomes `--data a --mix b`.
    """
    others = []
    lists: dict[str, list[str]] = {}
    flag = ""
    position = 0  # of the word among its flag's values, from 1
    for word in words:
        if word.startswith("-"):
            flag = word
            position = 0
        else:
            position += 1
        if flag in _LIST_FLAGS:
            values = lists.setdefault(flag, [])
            if position:
                values.append(word)
        elif mixes and flag == "--data" and position > 1:
            lists.setdefault("--mix", []).append(word)
        else:
            others.append(word)
    for flag, values in lists.items():
        others += [flag, *values]
    return others
