"""The public names, signatures and command options. Run this file to record additions, and to write docs/api.md."""

import ast
import dataclasses
import inspect
import json
import sys
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from textwrap import dedent

import functrain as ft
from functrain_recipes.cli import COMMANDS, _command

RECORD = Path(__file__).parent / "reference/public-surface.json"
PAGE = Path(__file__).parents[1] / "docs/api.md"
FOR_OUR_PACKAGES = (
    "Quantizer.assembled", "BlockQuantizer.assembled", "Quantizer.rounder", "BlockQuantizer.rounder",
    "Config.head_name", "Calibration.of_head",
    "Statistics.of_channels", "Site.before_cut", "Decoder.through_blocks", "View.means_of",
)  # fmt: skip
"""Members that one package needs of another, and that users do not."""
SHARED_ARGUMENTS = {
    "params state bundle model": "The weights, a `TrainState`, a `Bundle`, and a model such as `bundle.model`",
    "axes masks kind": "A model's `Axes`; what is alive, as in `state.masks`; a kind of axis, such as `mlp`",
    "batch batches windows": "A dict of `inputs`, `targets` and `weights`; some of them; those to calibrate on",
    "objective optimizer source cursor": "As in [Internals](internals.md#types)",
    "frozen buffers micro_batch_size": "As for a step: leaves that are not trained, a module's buffers, rows at once",
    "tree x y": "Any pytrees of tensors, or tensors",
    "key": "A key from `random.key`, or a seed where the default is one",
    "shape device": "Those of the result",
    "lr": "The learning rate: a number, a tensor or a schedule",
    "b1 b2 eps": "The decays of the first and the second moment, and what is added to the root of the second",
    "where decay name leaf": "`where(name, leaf)` chooses leaves. An optimizer's `decay` chooses those that decay",
    "steps warmup": "In a schedule, all steps and those in which the learning rate rises",
    "operator iterations samples": "A product from `curvature`; the most Lanczos steps; the number of random vectors",
    "text records tokenizer": "A `data.Text` or a path; what `read_records` gives; a bundle's tokenizer",
    "length batch_size count": "The tokens in a row, the rows in a batch, and the number of rows",
    "vocab": "The model's vocabulary, which every id must fit",
    "passes sequential": "As in `passes.run`",
    "donate": "The call may use up the tensors that it is given, which saves memory",
    "folder file out revision": "Paths, of which `out` is a run's folder or a page; a Hub branch, tag or commit",
    "progress visible label": "Whether to show a progress bar, and its title",
    "head_dim wiring": "The size of one head; a connectome's weights and masks",
}
"""They mean the same wherever they stand, so the page explains them once."""
MODULES = {f"ft.{name}": getattr(ft, name) for name in ft.__all__ if inspect.ismodule(getattr(ft, name))}


def ours(thing):
    return getattr(thing, "__module__", "").startswith("functrain") and (
        inspect.isfunction(thing) or inspect.isclass(thing)
    )


def shown(default):
    return default.__name__ if inspect.isfunction(default) else "..." if type(default) is object else repr(default)


def parameters(thing):
    """As written in a call, in order, with `*` before those that must be named."""
    if not (ours(thing) or isinstance(thing, partial)) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    found = []
    for p in inspect.signature(thing).parameters.values():
        if p.kind == p.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        found += [stars + p.name + ("" if p.default is p.empty else f"={shown(p.default)}")] * (p.name != "self")
    return found


def members(thing):
    own = [name for kind in thing.__mro__ if ours(kind) for name in vars(kind)] if inspect.isclass(thing) else ()
    own = [name for name in own if f"{thing.__name__}.{name}" not in FOR_OUR_PACKAGES]
    return {name: getattr(thing, name) for name in own if name == "__call__" or not name.startswith("_")}


def surface():
    found = {}
    for prefix, module in {"ft": ft, **MODULES}.items():
        for name in module.__all__:
            found[f"{prefix}.{name}"] = parameters(thing := getattr(module, name))
            found |= {f"{prefix}.{name}.{own}": parameters(x) for own, x in members(thing).items() if module is not ft}
    for name in COMMANDS:
        command = _command(name)
        defaults = [(field.name, field.default) for field in dataclasses.fields(command.options)]
        options = [name + ("" if default is dataclasses.MISSING else f"={default!r}") for name, default in defaults]
        aliases = [f"{alias}={flag if type(flag) is str else 'a rule'}" for alias, flag in command.aliases.items()]
        found[f"functrain {name}"] = ["*", *options, *aliases]
    return dict(sorted(found.items()))


def breaks(then, now):
    """What a program written against `then` would trip over."""

    def by_place(names):
        positional = names[: next((place for place, name in enumerate(names) if name.startswith("*")), None)]
        return [name.partition("=")[0] for name in positional]

    found = [f"{name} is gone" for name in then if name not in now]
    for name, old, new in ((name, then[name], now[name]) for name in then if name in now):
        # An argument that was required may gain a default.
        kept = (*new, *(entry.partition("=")[0] for entry in new), "*")
        lost = [entry for entry in old if entry not in kept]
        found += [f"{name} lost or changed {entry}" for entry in lost]
        found += [f"{name} needs {more}" for more in new if more not in old and "=" not in more and more[0] != "*"]
        found += [f"{name} changed its order"] * (by_place(new)[: len(by_place(old))] != by_place(old))
    return found


def prose(thing):
    """A docstring as Markdown, with its example in a code block."""
    parts = inspect.cleandoc(thing.__doc__ or "").split("\n\n")
    return "".join(f"```pycon\n{part}\n```\n\n" if part.startswith(">>>") else f"{part}\n\n" for part in parts if part)


def written_doc(thing):
    """Not the signature that dataclasses and NamedTuples put in a missing docstring's place."""
    return "" if (thing.__doc__ or "").startswith(f"{thing.__name__}(") else prose(thing)


def field_docs(thing):
    """The strings that follow a class's fields, which Python does not keep."""
    body = ast.parse(dedent(inspect.getsource(thing))).body[0].body if inspect.isclass(thing) else ()
    pairs = ((a, b.value) for a, b in pairwise(body) if isinstance(a, ast.AnnAssign) and isinstance(b, ast.Expr))
    return {field.target.id: " ".join(doc.value.split()) for field, doc in pairs}


def page():
    tops = ", ".join(f"`{name}`" for name in ft.__all__ if f"ft.{name}" not in MODULES)
    text = "# API\n\nEvery public name; any other may change. The tests run the examples, with `torch`, `Path`, "
    text += "`functrain as ft`\nand the module's own names imported.\n"
    text += f"These are also at the top, as in `ft.load`: {tops}.\n\n"
    text += " · ".join(f"[{prefix[3:]}](#ft{prefix[3:]})" for prefix in MODULES) + "\n\n"
    text += "These arguments have the meanings below, unless an entry says otherwise.\n\n"
    text += "| Arguments | Meaning |\n|---|---|\n"
    text += "".join(f"| `{'`, `'.join(names.split())}` | {x} |\n" for names, x in SHARED_ARGUMENTS.items()) + "\n"
    for prefix, module in MODULES.items():
        text += f"## {prefix}\n\n{prose(module)}"
        for name in (name for name in module.__all__ if ours(getattr(module, name))):
            text += f"**`{name}({', '.join(parameters(thing := getattr(module, name)))})`**\n\n{written_doc(thing)}"
            fields = field_docs(thing)
            text += "".join(f"- `.{own}` {fields[own]}\n" for own in fields if f"{name}.{own}" not in FOR_OUR_PACKAGES)
            for own, x in members(thing).items():
                x = x.__func__ if inspect.ismethod(x) else x
                call = f"({', '.join(p for p in parameters(x) if p != 'cls')})" if inspect.isfunction(x) else ""
                if call or (isinstance(x, property | cached_property) and x.__doc__):
                    text += f"- `.{own}{call}` {' '.join(prose(x).split())}".rstrip() + "\n"
            text += "" if text.endswith("\n\n") else "\n"
        if others := [f"`{name}`" for name in module.__all__ if not ours(getattr(module, name))]:
            text += f"Types and constants: {', '.join(others)}.\n\n"
    return text.rstrip() + "\n"


if __name__ == "__main__":
    broken = breaks(json.loads(RECORD.read_text()), surface())
    if broken and "--accept-breaks" not in sys.argv:
        raise SystemExit("\n".join([*broken, "Put each upgrade step in CHANGELOG.md, and add --accept-breaks."]))
    lines = [f"{json.dumps(name)}: {json.dumps(entries)}" for name, entries in surface().items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(), encoding="utf-8")
