"""Reading and writing a GGUF file's tokenizer share these tables.

llama.cpp knows each pre-tokenizer by a name. It checks nothing, so a wrong name gives other ids with no error.
"""

from typing import NamedTuple

PREFIX = "tokenizer.ggml."

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
NO_MERGE = "ĀĀ ĀĀ"
"""llama.cpp requires at least one BPE merge. The `bytes` tokenizer has none, so it gets this dummy merge, whose two
halves never occur as tokens."""

STOP_KEYS = ("eos", "eot", "eom")
"""A file has room for three stop tokens, under these names."""
OTHER_SPECIAL_KEYS = {"bos": "bos", "unknown": "unk", "padding": "pad"}
"""This maps GGUF's name for each other special token to transformers' name."""

# The `tokenizers` library has these two splits built in. Any other split is a regular expression.
GPT2_SPLIT = "GPT-2's"
DIGIT_SPLIT = "each digit"

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]
    """These rules split the text in turn."""
    ignores_merges: bool = False
    """It is true if a piece that is a token as a whole skips the merges."""


def _words(number: str, with_marks: bool = False) -> str:
    """Return a rule that splits at the ends of words. `with_marks`, combining accents count as letters."""
    letters = r"\p{L}\p{M}" if with_marks else r"\p{L}"
    word = f"[{letters}]+" if with_marks else f"{letters}+"
    return rf"{_CONTRACTION}|{_BEFORE_WORD}{word}|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _cased_words(number: str, ending: str) -> str:
    """Return a rule that also splits a word where a capital follows a small letter."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_GPT2 = PreTokenizer((GPT2_SPLIT,))
_SMOLLM = PreTokenizer((DIGIT_SPLIT, GPT2_SPLIT))
_LLAMA3 = PreTokenizer((_words(_UP_TO_THREE_DIGITS),), ignores_merges=True)
_DBRX = PreTokenizer((_words(_UP_TO_THREE_DIGITS),))
_QWEN2 = PreTokenizer((_words(_ONE_DIGIT),))

PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), _GPT2),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), _SMOLLM),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2", "pixtral", "falcon3", "falcon-h1"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _DBRX),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), _QWEN2),
    "qwen35": PreTokenizer((_words(_ONE_DIGIT, with_marks=True),)),
    "tekken": PreTokenizer((_cased_words(_ONE_DIGIT, ""),), ignores_merges=True),
    "gpt-4o": PreTokenizer((_cased_words(_UP_TO_THREE_DIGITS, f"{_CONTRACTION}?"),)),
}
"""These are the pre-tokenizers by llama.cpp's names. The reader accepts all of the names. Where several name the
same rules, the writer uses the first."""
