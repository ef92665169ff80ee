"""The converter's file lends its tokenizer. The model's chat template and stop tokens replace the file's."""

from collections.abc import Mapping

import gguf

from functrain.errors import InputError
from functrain.io._gguf.like.entries import MismatchError
from functrain.io._gguf.vocabulary import PREFIX, STOP_KEYS
from functrain.io._gguf.write_vocabulary import add_chat_templates, stops_to_write
from functrain.models._bundle import Bundle
from functrain.text._tokenizer import HFTokenizer

_KEYS = gguf.Keys.Tokenizer


def require_same_vocabulary(bundle: Bundle, fields: Mapping[str, gguf.GGUFValue]) -> None:
    """Raise unless the file has each token that the model has a row for, under the same id, and no other."""
    tokens = fields[_KEYS.LIST].value if _KEYS.LIST in fields else None
    if not isinstance(tokens, list) or _KEYS.MODEL not in fields:
        raise MismatchError("has no vocabulary")
    tokenizer = bundle.tokenizer
    if tokenizer is None:
        return
    if not isinstance(tokenizer, HFTokenizer):
        raise MismatchError("has another tokenizer than the model")

    token_of = {token_id: token for token, token_id in tokenizer.stock.get_vocab().items()}
    for token_id in sorted(token_of):
        if token_id >= bundle.model.vocab:
            break
        token = token_of[token_id]
        if token_id >= len(tokens):
            raise MismatchError(f"has a vocabulary that lacks the model's token {token!r}")
        if tokens[token_id] != token and tokens[token_id] not in _other_spellings(tokenizer, token):
            raise MismatchError(
                f"has another vocabulary: its token {token_id} is {tokens[token_id]!r}, and the model's is {token!r}"
            )
    kinds = fields[_KEYS.TOKEN_TYPE].value if _KEYS.TOKEN_TYPE in fields else ()
    for token_id, (token, kind) in enumerate(zip(tokens, kinds, strict=False)):
        is_lacking = token_id not in token_of or token_id >= bundle.model.vocab
        if is_lacking and kind == gguf.TokenType.NORMAL:
            raise MismatchError(f"has a vocabulary with the token {token!r}, which the model lacks")


def _other_spellings(tokenizer: HFTokenizer, token: str) -> list[str]:
    """The converter writes an added token as the text that it stands for, and may take a byte from SentencePiece."""
    text = tokenizer.stock.decode(tokenizer.stock.encode(token, add_special_tokens=False))
    as_byte = [f"<0x{ord(token):02X}>"] if len(token) == 1 else []
    return [text, text.replace("▁", " "), token.replace("▁", " "), *as_byte]


def with_chat_settings(bundle: Bundle, fields: Mapping[str, gguf.GGUFValue]) -> dict[str, gguf.GGUFValue]:
    """Return the file's metadata with the model's stop tokens, and with its chat templates if it has any.

    The writer calls this, since the tokenizer may change after the model has got its layout.
    """
    try:
        require_same_vocabulary(bundle, fields)
    except MismatchError as mismatch:
        raise InputError(f"The GGUF file whose layout this model has taken {mismatch}.") from None
    if bundle.tokenizer is None:
        return dict(fields)
    writer = gguf.GGUFWriter(None, "")
    add_chat_templates(writer, bundle.tokenizer)
    if any(key.startswith(_KEYS.CHAT_TEMPLATE) for key in writer.kv_data[0]):
        fields = {key: field for key, field in fields.items() if not key.startswith(_KEYS.CHAT_TEMPLATE)}
    for key, token_id in _changed_stops(stops_to_write(bundle), fields).items():
        writer.add_uint32(key, token_id)
    return {**fields, **{key: field for key, field in writer.kv_data[0].items() if key.startswith("tokenizer.")}}


def _changed_stops(stops: list[int], fields: Mapping[str, gguf.GGUFValue]) -> dict[str, int]:
    """Return the keys to set, so that the file stops at each of the model's `stops`, and its EOS is one of them."""
    eos_key, *other_keys = (f"{PREFIX}{name}_token_id" for name in STOP_KEYS)
    missing = list(stops)
    free_keys = []
    # An absent key is used before one at which the converter has chosen to stop.
    for key in (eos_key, *sorted(other_keys, key=fields.__contains__)):
        if key in fields and fields[key].value in missing:
            missing.remove(fields[key].value)
        else:
            free_keys.append(key)
    stale_eos = {eos_key: stops[0]} if eos_key in free_keys else {}
    return stale_eos | dict(zip(free_keys, missing, strict=False))
