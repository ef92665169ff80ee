"""The rouge-score package computes ROUGE (Lin, 2004). This module splits text for it, in any script."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from statistics import fmean

from functrain.errors import InputError

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# In the scripts that put no spaces between words, Unicode's names for the letters start with one of these.
_UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# This matches the ideographic full stop, the full-width exclamation and question marks, the danda and the Arabic
# question mark.
_SENTENCE_END = re.compile("([\u3002\uff01\uff1f\u0964\u061f])")


def rouge(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the mean F1 x 100 of `rouge1`, `rouge2`, `rougeL` and `rougeLsum`, with English words stemmed.

    Each of the `answers` is compared with its entry of `references`. In scripts that are written without spaces, such
    as Chinese, each character counts as a word.
    """
    try:
        from nltk.stem.porter import PorterStemmer
        from nltk.tokenize import PunktSentenceTokenizer
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError:
        raise InputError("ROUGE needs the rouge-score package. Run: pip install rouge-score") from None
    scorer = RougeScorer(_KINDS, tokenizer=_WordTokenizer(PorterStemmer().stem))
    splitter = PunktSentenceTokenizer()  # It is untrained, so it needs no download.

    def sentence_a_line(text: str) -> str:
        """Put each sentence on a line of its own, which is how `rougeLsum` tells them apart."""
        lines = _SENTENCE_END.sub("\\1\n", text).splitlines()
        return "\n".join(sentence for line in lines for sentence in splitter.tokenize(line))

    pairs = zip(answers, references, strict=True)
    scores = [scorer.score(sentence_a_line(reference), sentence_a_line(answer)) for answer, reference in pairs]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in _KINDS}


class _WordTokenizer:
    """This splits text in any script. It agrees with rouge-score's tokenizer on ASCII, but that drops other letters."""

    def __init__(self, stem: Callable[[str], str]) -> None:
        self._stem = stem

    def tokenize(self, text: str) -> list[str]:
        folded = unicodedata.normalize("NFKC", text).casefold()
        words = "".join(map(_spaced, folded)).split()
        return [self._stem(word) if word.isascii() and len(word) > 3 else word for word in words]


def _spaced(character: str) -> str:
    """Return the character, with spaces around it if it is a word by itself, or a space if it is part of none."""
    category = unicodedata.category(character)
    if category == "So":  # a symbol, such as an emoji
        return f" {character} "
    if category[0] not in "LMN":  # neither a letter, a mark on one, nor a number
        return " "
    if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
        return f" {character} "
    return character
