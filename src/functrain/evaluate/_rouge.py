"""ROUGE (Lin, 2004), through the rouge-score package."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from statistics import fmean

from functrain.errors import InputError

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# The starts of Unicode's names for the letters of scripts that put no spaces between words.
_UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# The ideographic full stop, the full-width exclamation and question marks, the danda and the Arabic question mark.
_SENTENCE_END = re.compile("([\u3002\uff01\uff1f\u0964\u061f])")


def rouge(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean F1 x 100 of `rouge1`, `rouge2`, `rougeL` and `rougeLsum`, with English words stemmed.

    Each of the `answers` is held against its entry of `references`. In scripts that are written without spaces, such as
    Chinese, each character counts as a word.
    """
    try:
        from nltk.stem.porter import PorterStemmer
        from nltk.tokenize import PunktSentenceTokenizer
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError:
        raise InputError("ROUGE needs the rouge-score package. Run: pip install rouge-score") from None
    scorer = RougeScorer(_KINDS, tokenizer=_Words(PorterStemmer().stem))
    splitter = PunktSentenceTokenizer()

    def by_sentence(text: str) -> str:
        """Lsum reads one sentence a line. The splitter is untrained, so it needs no download."""
        lines = _SENTENCE_END.sub("\\1\n", text).splitlines()
        return "\n".join(sentence for line in lines for sentence in splitter.tokenize(line))

    pairs = zip(answers, references, strict=True)
    scores = [scorer.score(by_sentence(reference), by_sentence(answer)) for answer, reference in pairs]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in _KINDS}


class _Words:
    """Splits text in any script. rouge-score's tokenizer, with which it agrees on ASCII, drops all other letters."""

    def __init__(self, stem: Callable[[str], str]) -> None:
        self._stem = stem

    def tokenize(self, text: str) -> list[str]:
        folded = unicodedata.normalize("NFKC", text).casefold()
        words = "".join(map(_spaced, folded)).split()
        return [self._stem(word) if word.isascii() and len(word) > 3 else word for word in words]


def _spaced(character: str) -> str:
    """Return the character, with spaces around it if it is a word by itself, or a space if it is part of none."""
    category = unicodedata.category(character)
    if category == "So":  # such as an emoji
        return f" {character} "
    if category[0] not in "LMN":  # letters, their marks, and numbers
        return " "
    return f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED) else character
