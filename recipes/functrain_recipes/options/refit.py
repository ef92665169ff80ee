"""The option of every command that refits matrices by least squares."""

from dataclasses import dataclass

from functrain_recipes.command_line.values import Amount


@dataclass(frozen=True, kw_only=True)
class RefitOptions:
    ridge: Amount | None = None
    """How hard a refit pulls toward the old weights. By default it is chosen for each matrix, on held-out windows."""
