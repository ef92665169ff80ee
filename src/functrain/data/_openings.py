"""Each text that a model samples begins with an opening: a few words from a built-in list of varied ones.

Without an opening, a model that is tuned for one task would sample only text of that task.
"""

from collections import deque
from importlib.resources import files
from itertools import takewhile

from functrain.data._bos import bos_of
from functrain.errors import InputError
from functrain.models._bundle import Bundle, stop_tokens
from functrain.text._tokenizer import Tokenizer


class Openings:
    """`Openings` chooses the first tokens of each sampled document or conversation, for windows of `length` tokens."""

    def __init__(self, bundle: Bundle, length: int) -> None:
        tokenizer = bundle.tokenizer
        vocab = bundle.model.vocab
        self._length = length
        self._bos = bos_of(tokenizer)
        self._words: list[list[int]] = []
        self.template: list[int] = []
        """These are the tokens that the chat template puts before the user's first words.

        The list is empty if there is no template, or if they would leave no room in a window.
        """
        self.ends: set[int] = set()
        if tokenizer:
            lines = files("functrain.data").joinpath("_openings.txt").read_text(encoding="utf-8").splitlines()
            self._words = [ids for ids in map(tokenizer.encode, lines) if ids and max(ids) < vocab]
            template = _before_first_words(tokenizer, self._bos)
            self.template = template if len(template) < length - 2 else []
        if self._words:
            self.ends = set(stop_tokens(bundle))
        else:
            first = bundle.config.get("bos_token_id")
            self._words = [[first if isinstance(first, int) and first < vocab else 0]]

    def of_document(self, draw: float, after: int | None = None) -> list[int]:
        """Return the opening of a document, chosen by the uniform random number `draw`.

        `after` is the token before the opening. If that token is BOS, no second BOS is added.
        """
        return self._with_words([] if self._bos == [after] else self._bos, draw)

    def of_conversation(self, draw: float) -> list[int]:
        return self._with_words(self.template, draw)

    def _with_words(self, start: list[int], draw: float) -> list[int]:
        words = self._words[int(draw * len(self._words))]
        return start + words[: max(1, (self._length - len(start)) // 4)]  # most of a window is for the model


class Row:
    """A `Row` is one window that is being sampled. It starts with an opening, and gets another when its text ends."""

    def __init__(self, openings: Openings, draws: list[float]) -> None:
        """`draws` has a uniform random number for each position, which chooses an opening that starts there.

        One more, at the end, decides whether the first text is a conversation or a document.
        """
        self._openings = openings
        self._draws = draws
        is_conversation = bool(openings.template) and draws[-1] < 0.5
        first, *rest = openings.of_conversation(draws[0]) if is_conversation else openings.of_document(draws[0])
        self.ids = [first]
        self.is_sampled = [False]
        self._waiting = deque(rest)
        self._turns_left = 2 if is_conversation else 1

    def extend(self, sampled: int) -> None:
        """Append the opening's next token, or else the sampled one."""
        self.is_sampled.append(not self._waiting)
        if self._waiting:
            self.ids.append(self._waiting.popleft())
            return
        self.ids.append(sampled)
        if sampled in self._openings.ends:
            self._turns_left -= 1
        if not self._turns_left:
            self._waiting.extend(self._openings.of_document(self._draws[len(self.ids) - 1], after=sampled))
            self._turns_left = 1


def _before_first_words(tokenizer: Tokenizer, bos: list[int]) -> list[int]:
    try:
        chats = [tokenizer.encode_chat([{"role": "user", "content": word}])[0] for word in ("Why", "1")]
    except InputError:  # it has no chat template
        return []
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(*chats, strict=False))
    shared = [token for token, _ in pairs]
    return shared if shared[: len(bos)] == bos else bos + shared
