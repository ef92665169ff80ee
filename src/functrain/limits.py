"""How large an input may be, or claim to be. Each limit is well above real use, and what passes one is refused."""

import json
from typing import Any

from functrain.errors import InputError, first_line

RECORD = 1 << 25
"""Characters in one row of a table or one record."""
JSON_DEPTH = 100
"""Arrays and objects inside one another."""
JSON_BYTES = 1 << 26
"""A JSON file that is read whole, such as a config, an index of weights or a manifest."""
GGUF_ITEMS = 1 << 20
"""In one list of a GGUF header. The longest in use hold a tokenizer's merges, about half as many."""
LAYERS = 1024
"""Llama 3.1 405B has 126."""
DIMENSION = 1 << 27
"""Any other size in a model's config. The largest in use is a number of positions, at about ten million."""
PARAMETERS = 4 * 10**12
SHARD_TOKENS = 1 << 30
"""In a shard that we write, whose header counts in int32. One that we read must hold just what its header claims."""


def record_too_long(place: object) -> InputError:
    return InputError(f"{place} is longer than {RECORD:,} characters, the limit for one record. Split it into several.")


def nested_too_deeply(place: object) -> InputError:
    return InputError(f"{place} nests arrays and objects more than {JSON_DEPTH} deep, which is the limit. Flatten it.")


def require_shallow(place: object, value: Any) -> None:
    """Raise if a parsed JSON value passes `JSON_DEPTH`."""
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise nested_too_deeply(place)


def parse_json(name: object, content: bytes) -> Any:
    """The value of a whole JSON file, or an `InputError` that names it. `JSON_BYTES + 1` bytes of it are enough.

    >>> parse_json("config.json", b'{"layers": [2]}')
    {'layers': [2]}
    """
    if len(content) > JSON_BYTES:
        raise InputError(f"{name} is larger than {JSON_BYTES:,} bytes, the limit for such a file. Is it the right one?")
    try:
        value = json.loads(content)
    except RecursionError:
        raise nested_too_deeply(name) from None
    except ValueError as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}.") from error
    require_shallow(name, value)
    return value
