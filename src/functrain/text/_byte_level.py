"""Byte-level tokenizers spell each byte as one letter. An added token is plain text, and needs care in decoding."""

from collections.abc import Iterable
from functools import cache
from typing import Any


@cache
def byte_alphabet() -> tuple[str, ...]:
    """Return the letter of each byte from 0 to 255."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return tuple(letter for _, letter in sorted(bytes_to_unicode().items()))


def decode_verbatim(backend: Any, tokens: Iterable[str]) -> bool:
    """Make a tokenizer of the `tokenizers` library decode these added tokens as their text. Return whether it changed.

    The byte-level decoder would read the é of an added token "café" as the letter for the byte E9, which is not valid
    UTF-8. So a decoding step is inserted before it, which rewrites such a token as the letters of its UTF-8 bytes.
    """
    from tokenizers import Regex, decoders

    decoder = backend.decoder
    if decoder is None or b'"ByteLevel"' not in decoder.__getstate__():
        return False
    steps = []
    for token in tokens:
        if token.isascii() or decoder.decode([token]) == token:
            continue
        spelled = "".join(byte_alphabet()[byte] for byte in token.encode())
        escaped = "".join(rf"\x{{{ord(letter):x}}}" for letter in token)
        steps.append(decoders.Replace(Regex(rf"\A{escaped}\z"), spelled))
    if steps:
        backend.decoder = decoders.Sequence([*steps, decoder])
    return bool(steps)
