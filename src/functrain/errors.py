"""The one exception for a user's mistake."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message names the cause and the mend, with arguments in backticks.

    The command line prints it with its own flags in their place, and exits with status 2.
    """


def first_line(error: BaseException) -> str:
    """A library's exception, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_among(kind: str, name: object, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"No {kind} is called {name!r}. There are: {', '.join(known)}.")
