"""The held-out records are chosen by their content, so their order and their repeats do not matter."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from functrain.data._held_out import ONE_IN, HeldOut, Rows, content_hash
from functrain.data._instructions import Examples
from functrain.errors import InputError

_MOST_HELD_OUT = 1000  # groups
_MOST_WITH_ONE_PROMPT = 20  # different records


class Records:
    """`Records` splits tokenized records. It groups them by prompt, and holds out only whole groups."""

    def __init__(self, examples: Examples) -> None:
        self._rows = examples.rows
        self._contents = np.array([content_hash(row.tobytes()) for row in self._rows], np.int64)
        self._records = self._contents if examples.records is None else np.asarray(examples.records, np.int64)
        self._prompts = self._records if examples.groups is None else np.asarray(examples.groups, np.int64)
        self._groups = _groups(self._prompts, self._records)

    def hold_out(self, count: int | None) -> HeldOut:
        # Sorting by hash shuffles the groups, in an order that their position in the data does not affect.
        groups = np.unique(self._groups)
        if len(groups) < 2:
            raise InputError(
                "A single record cannot serve for training and for validation, however often it is repeated. "
                "Give more, or `eval_data`."
            )
        chosen = groups[: min(math.ceil(len(groups) / ONE_IN), _MOST_HELD_OUT)]
        places = np.flatnonzero(np.isin(self._groups, chosen))
        _, first_copies = np.unique(self._contents[places], return_index=True)
        distinct = places[first_copies]
        in_order = distinct[np.argsort(self._groups[distinct], kind="stable")]
        # Conversations that open alike, as with a greeting, may share their first row with those that are trained on.
        is_unseen = ~np.isin(self._contents[in_order], np.delete(self._contents, places))
        in_order = in_order[is_unseen] if is_unseen.any() else in_order
        rows = [self._rows[place] for place in in_order[:count].tolist()]
        prompts = frozenset(self._prompts[places].tolist())
        records = frozenset(self._records[places].tolist())
        return HeldOut(rows, prompts=prompts, records=records)

    def hold_out_all(self, count: int | None) -> HeldOut:
        """Hold out every record, and give the leading `count` rows."""
        prompts = frozenset(self._prompts.tolist())
        records = frozenset(self._records.tolist())
        return HeldOut(self._rows[:count], prompts=prompts, records=records)

    def overlaps(self, held: HeldOut) -> bool:
        return not self._kept(held).all()

    def is_source_of(self, held: HeldOut) -> bool:
        return bool(held.records) and held.records == set(self._records.tolist())

    def rows_apart_from(self, held: HeldOut) -> Rows:
        places = np.flatnonzero(self._kept(held))
        if not len(places):
            raise InputError("Every record is among the held-out ones, so none is left to train on. Give other data.")
        fingerprint = hashlib.sha256(self._contents[places].tobytes()).hexdigest()[:16]
        return Rows(lambda place: self._rows[int(places[place])], len(places), fingerprint)

    def _kept(self, held: HeldOut) -> NDArray[np.bool_]:
        is_new = ~np.isin(self._records, list(held.records))
        has_new_prompt = is_new & ~np.isin(self._groups, list(held.prompts | held.records))
        # If every training prompt also occurs in the evaluation data, with other answers, the user has split by answer
        # on purpose. Only identical records are then left out.
        return has_new_prompt if has_new_prompt.any() else is_new


def _groups(prompts: NDArray[np.int64], records: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each row's group: the hash of its prompt, or the hash of its record if the prompt is generic.

    A prompt is generic if many different records share it, or all of them do, as with "Hello" or "Write a poem". A
    record with such a prompt is grouped only with its own duplicates.
    """
    _, different_records = np.unique(records, return_index=True)
    distinct, counts = np.unique(prompts[different_records], return_counts=True)
    common = distinct[counts > _MOST_WITH_ONE_PROMPT] if len(distinct) > 1 else distinct
    return np.where(np.isin(prompts, common), records, prompts)
