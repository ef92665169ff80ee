"""ROUGE (Lin, 2004), through the rouge-score package."""

from collections.abc import Sequence
from statistics import fmean

from functrain.errors import InputError

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")


def rouge(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean F1 x 100 of `rouge1`, `rouge2`, `rougeL` and `rougeLsum`, with stemming.

    Each of the `answers` is held against its entry of `references`.
    """
    try:
        from nltk.tokenize import PunktSentenceTokenizer
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer
    except ImportError:
        raise InputError("ROUGE needs the rouge-score package. Run: pip install rouge-score") from None
    # Without a tokenizer of ours, the scorer would set up logging for the whole process.
    scorer, splitter = RougeScorer(_KINDS, tokenizer=DefaultTokenizer(use_stemmer=True)), PunktSentenceTokenizer()

    def by_sentence(text: str) -> str:
        """Lsum reads one sentence a line. The splitter is untrained, so it needs no download."""
        return "\n".join(sentence for line in text.splitlines() for sentence in splitter.tokenize(line))

    scores = [scorer.score(by_sentence(r), by_sentence(a)) for a, r in zip(answers, references, strict=True)]
    return {kind: 100 * fmean(score[kind].fmeasure for score in scores) for kind in _KINDS}
