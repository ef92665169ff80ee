"""Programs written against a release keep working."""

import inspect
import json
import re

import pytest

from public_surface import MODULES, PAGE, RECORD, SHARED_ARGUMENTS, breaks, ours, page, surface, written_doc


def test_nothing_public_is_gone_or_changed():
    assert not breaks(json.loads(RECORD.read_text()), surface())


def test_additions_are_recorded_and_documented():
    assert json.loads(RECORD.read_text()).keys() == surface().keys(), "Run: python tests/public_surface.py"
    assert PAGE.read_text(encoding="utf-8") == page(), "Run: python tests/public_surface.py"


@pytest.mark.parametrize("prefix", MODULES)
def test_every_public_function_and_class_says_what_it_does(prefix):
    things = [getattr(MODULES[prefix], name) for name in MODULES[prefix].__all__]
    assert not [thing.__name__ for thing in things if ours(thing) and not written_doc(thing)]
    assert any(">>>" in (thing.__doc__ or "") for thing in (MODULES[prefix], *filter(ours, things))), "no example"


@pytest.mark.parametrize("prefix", MODULES)
def test_every_argument_of_a_public_function_is_explained(prefix):
    things = (getattr(MODULES[prefix], name) for name in MODULES[prefix].__all__)
    for function in filter(inspect.isfunction, filter(ours, things)):
        words = re.findall(r"\w+", " ".join([function.__doc__.partition(">>>")[0].lower(), *SHARED_ARGUMENTS]))
        assert not inspect.signature(function).parameters.keys() - set(words), function.__name__


def test_recipes_and_examples_use_public_names_alone():
    scripts = [*PAGE.parents[1].glob("recipes/**/*.py"), *PAGE.parents[1].glob("examples/*.py")]
    code = "".join(script.read_text(encoding="utf-8") for script in scripts)
    used = {name for name in re.findall(r"\bft\.\w+\.\w+", code) if name.rpartition(".")[0] in MODULES}
    assert len(used) > 50 and not used - surface().keys() and "from functrain." not in code


@pytest.mark.parametrize(
    ("now", "count"),
    [
        (["a", "b=1", "c=2", "*", "d=3", "e=4"], 0),
        (["a=0", "b=1", "*", "d=3"], 0),
        (["b=1", "a", "*", "d=3"], 1),
        (["a", "b", "*", "d=3"], 2),
        (["a", "b=1", "*", "d=0", "e"], 2),
    ],
)
def test_what_counts_as_a_break(now, count):
    assert len(breaks({"f": ["a", "b=1", "*", "d=3"]}, {"f": now})) == count
