"""How large an input may be, or claim to be. Each limit is well above real use, and a larger input is refused."""

import json
from typing import Any

from functrain.errors import InputError, first_line

RECORD = 1 << 25
"""One record, or one row of a table, may have this many characters."""
JSON_DEPTH = 100
"""Arrays and objects may nest this deep."""
JSON_BYTES = 1 << 26
"""A JSON file that is read whole may be this large. Configs, indexes of weights and manifests are such files."""
GGUF_ITEMS = 1 << 20
"""One list in a GGUF header may be this long. The longest in use hold a tokenizer's merges, and are half as long."""
LAYERS = 1024
"""A model may have this many layers. Llama 3.1 405B has 126."""
DIMENSION = 1 << 27
"""Any other size in a config may be this large. The largest in use is a number of positions, at about ten million."""
PARAMETERS = 4 * 10**12
"""A model may have this many parameters."""
SHARD_TOKENS = 1 << 30
"""A shard that functrain writes may have this many tokens, since its header counts them in an int32."""


def record_too_long(place: object) -> InputError:
    return InputError(f"{place} is longer than {RECORD:,} characters, the limit for one record. Split it into several.")


def nested_too_deeply(place: object) -> InputError:
    return InputError(f"{place} nests arrays and objects more than {JSON_DEPTH} deep, which is the limit. Flatten it.")


def require_shallow(place: object, value: Any) -> None:
    """Raise if a parsed JSON value nests deeper than `JSON_DEPTH`."""
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise nested_too_deeply(place)


def parse_json(name: object, content: bytes) -> Any:
    """Return the value of a whole JSON file, or raise an `InputError` that has the file's `name`.

    A caller need not read more than `JSON_BYTES + 1` bytes of `content`, since a longer file is refused.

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
