"""The library raises one exception for every mistake of a user's."""

from collections.abc import Collection


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix, with the names of arguments in backticks.

    The command line prints the message with those names replaced by its own flags, and exits with status 2.
    """


def first_line(error: BaseException) -> str:
    """Return the first line of another library's exception, to quote inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_among(kind: str, name: object, known: Collection[str]) -> None:
    """Raise unless `name` is one of the `known` names. The message lists them, and calls each one a `kind`."""
    if name not in known:
        raise InputError(f"No {kind} is called {name!r}. There are: {', '.join(known)}.")
