"""There are two kinds of tokenizer: one for raw UTF-8 bytes, and a wrapper for any that transformers can load."""

import copy
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from functrain._files import read_json, small_files, write_files
from functrain.errors import InputError, first_line
from functrain.text._byte_level import decode_verbatim
from functrain.text._chat import Chat
from functrain.text._speller import Speller
from functrain.text._tokenizer_files import CONFIG, GENERIC_CLASS, RULES, portable
from functrain.text._tokenizer_files import is_tokenizer_file as is_tokenizer_file

_BYTES_MARK = b'"eos_token": "<0x00>"'  # Only the config that `ByteTokenizer` writes has this.
_TEST_SENTENCE = "The 12 lazy dogs don't sleep.\n\n\tnaïve  café 日本語"
NO_TEMPLATE = "A conversation needs a chat template, and the model has none. Name a `chat_template`, such as chatml."


class Tokenizer(Protocol):
    """functrain needs no more of a tokenizer than this."""

    @property
    def eos(self) -> int | None:
        """This id ends a document. A tokenizer may have none."""

    @property
    def size(self) -> int:
        """The size is one more than the largest id."""

    @property
    def files(self) -> Mapping[str, bytes]:
        """With these files in any folder, `AutoTokenizer` loads this tokenizer. They hold no local path."""

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokenize `text`. `special` adds the tokens that start a prompt, such as Llama's BOS, but never EOS."""

    def encode_each(self, texts: Sequence[str]) -> Sequence[Sequence[int]]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[range]]:
        """Return the conversation's ids in the chat template, and the places of each answer with its end token."""


class ByteTokenizer:
    """Ids 0 to 255 are UTF-8 bytes, and 0 is also EOS."""

    eos = 0
    size = 256

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(text.encode())

    def encode_each(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        return [memoryview(text.encode()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(byte for byte in ids if 0 < byte < 256).decode(errors="replace")

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[range]]:
        raise InputError(NO_TEMPLATE)

    @cached_property
    def files(self) -> dict[str, bytes]:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models

        # With no merges and no characters in the vocabulary, every character falls back to its bytes.
        backend = Backend(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0x00>", "split_special_tokens": True}
        return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


class HFTokenizer:
    """An `HFTokenizer` wraps the tokenizer that transformers loads from `folder`, which is kept as `stock`.

    `files` are the contents of the tokenizer's files in that folder, by name.
    """

    def __init__(self, folder: Path, files: Mapping[str, bytes]) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # AutoTokenizer would put Qwen2's own class in the place of our bytes.
        loader: Any = PreTrainedTokenizerFast if _BYTES_MARK in files.get(CONFIG, b"") else AutoTokenizer
        try:
            self.stock: Any = loader.from_pretrained(folder, trust_remote_code=False)
            # This first call also sets the backend's padding and truncation, which `encode_each` relies on.
            self._prompt_start = _prompt_start(self.stock)
        except Exception as error:
            raise InputError(f"Cannot load the tokenizer in {folder}: {first_line(error)}.") from error
        model_config = folder / "config.json"
        self._model_type = read_json(model_config).get("model_type") if model_config.is_file() else None
        self._has_changed_decoder = False
        self._chat = Chat(self.stock)
        self.eos: int | None = self.stock.eos_token_id
        self._refresh(files)

    def _refresh(self, files: Mapping[str, bytes]) -> None:
        """Set `size` and `files` from the tokens that `stock` has now, and the files that it was stored in."""
        from transformers import PreTrainedTokenizerFast

        backend = getattr(self.stock, "backend_tokenizer", None)
        if backend:
            added = [token.content for token in self.stock.added_tokens_decoder.values()]
            # A token that the merges can produce too is spelled in bytes already.
            plain_text = [token for token in added if backend.model.token_to_id(token) is None]
            self._has_changed_decoder |= decode_verbatim(backend, plain_text)
        # Without tokenizer.json, the vocabulary may lie in a file whose name is not on the list.
        if self._has_changed_decoder or RULES not in files:
            files = {**files, **self.as_loaded}
        # Any other class builds its decoder anew when it is loaded.
        is_generic = self._has_changed_decoder or type(self.stock) is PreTrainedTokenizerFast
        class_name = GENERIC_CLASS if is_generic else type(self.stock).__name__
        self.files: Mapping[str, bytes] = portable(files, self.stock, class_name)
        self.size: int = max(self.stock.get_vocab().values()) + 1

    @property
    def as_loaded(self) -> dict[str, bytes]:
        """Return a `tokenizer.json` with the rules that are in effect. The class may have replaced the file's."""
        backend = getattr(self.stock, "backend_tokenizer", None)
        return {RULES: backend.to_str().encode()} if backend else {}

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        ids = list(self.stock(text, add_special_tokens=False, verbose=False)["input_ids"])
        return self._prompt_start + ids if special else ids

    def encode_each(self, texts: Sequence[str]) -> Sequence[Sequence[int]]:
        # The backend skips the offsets and masks, and unlike its wrapper takes calls from several threads.
        if backend := getattr(self.stock, "backend_tokenizer", None):
            return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]
        return list(self.stock(list(texts), add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.stock.decode(list(ids), skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> tuple[list[int], list[range]]:
        if not self.chat:
            raise InputError(NO_TEMPLATE)
        return self.chat.whole(messages)

    @property
    def chat(self) -> Chat | None:
        return self._chat if self.stock.chat_template else None

    @property
    def speller(self) -> Speller:
        """The speller keeps control tokens out of a user's text, even if there is no chat template."""
        return self._chat.speller


def _prompt_start(stock: Any) -> list[int]:
    """Return the ids that go before a text. Some tokenizers put an EOS after it too, which would end a prompt."""
    encoded = stock("a", return_special_tokens_mask=True, verbose=False)
    start = []
    for token, is_special in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
        if not is_special:
            break
        start.append(token)
    return start


def chat_of(tokenizer: object) -> Chat | None:
    return tokenizer.chat if isinstance(tokenizer, HFTokenizer) else None


def on_day(tokenizer: Tokenizer, day: date | None) -> Tokenizer:
    """Return a copy of the tokenizer whose chat template takes `day` for today."""
    if not isinstance(tokenizer, HFTokenizer):
        return tokenizer
    dated = copy.copy(tokenizer)
    dated._chat = Chat(tokenizer.stock, day)
    return dated


def editable_copy(tokenizer: Tokenizer) -> HFTokenizer:
    """Return a copy of the tokenizer that may be changed.

    An `HFTokenizer` is copied in memory and not reloaded, since its files alone may not determine its class.
    """
    if not isinstance(tokenizer, HFTokenizer):
        with tempfile.TemporaryDirectory() as scratch:
            write_files(Path(scratch), tokenizer.files)
            return HFTokenizer(Path(scratch), tokenizer.files)
    duplicate = copy.copy(tokenizer)
    duplicate.stock = copy.deepcopy(tokenizer.stock)
    duplicate._chat = Chat(duplicate.stock, tokenizer._chat.day)
    return duplicate


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str], *, special: bool = False) -> HFTokenizer:
    """Return a new tokenizer that also has these tokens."""
    grown = editable_copy(tokenizer)
    if known := [token for token in tokens if not token or token in grown.stock.get_vocab()]:
        raise InputError(f"The token {known[0]!r} cannot be added: the tokenizer has it already, or it is empty.")
    grown.stock.add_tokens(list(tokens), special_tokens=special)
    with tempfile.TemporaryDirectory() as scratch:
        grown.stock.save_pretrained(scratch)
        grown._refresh(_tokenizer_files(Path(scratch)))
    if grown._model_type == "qwen2":
        _require_decodable_as_qwen2(tokens)
    return grown


def _require_decodable_as_qwen2(tokens: Sequence[str]) -> None:
    """Raise if transformers would decode one of these added tokens wrongly for a qwen2 model.

    With a qwen2 config, transformers uses the plain byte-level decoder, whatever the tokenizer's files say.
    """
    from tokenizers import decoders

    for token in tokens:
        decoded = decoders.ByteLevel().decode([token])
        if decoded != token:
            raise InputError(
                f"The token {token!r} cannot be added: for a qwen2 model, transformers would decode it as "
                f"{decoded!r}. Leave it out, and the tokenizer spells it in pieces."
            )


def same_tokens(one: Tokenizer, other: Tokenizer) -> bool:
    """Tell whether each id that `one` and the `other` both have stands for the same token. Either may have more."""
    if isinstance(one, HFTokenizer) and isinstance(other, HFTokenizer):
        return _differing_token(one, other) is None
    return type(one) is type(other) or tokenizer_difference(one, other) is None


def tokenizer_difference(one: Tokenizer, other: Tokenizer) -> str | None:
    """Describe how two tokenizers differ, or return None. Extra tokens at the end of one do not count."""
    if isinstance(one, HFTokenizer) and isinstance(other, HFTokenizer):
        difference = _differing_token(one, other)
        if difference:
            return difference
    first_ids = one.encode(_TEST_SENTENCE)
    second_ids = other.encode(_TEST_SENTENCE)
    if first_ids == second_ids:
        return None
    return (
        f"they split text differently: the first has {one.size:,} tokens and makes {len(first_ids)} of a test "
        f"sentence, and the second has {other.size:,} tokens and makes {len(second_ids)} of a test sentence"
    )


def _differing_token(one: HFTokenizer, other: HFTokenizer) -> str | None:
    """Name the first id that stands for different tokens in the two."""
    shared_ids = list(range(min(one.size, other.size)))
    first_tokens = one.stock.convert_ids_to_tokens(shared_ids)
    second_tokens = other.stock.convert_ids_to_tokens(shared_ids)
    for token_id, first, second in zip(shared_ids, first_tokens, second_tokens, strict=True):
        if first != second:
            return f"the id {token_id} is {first!r} in the first and {second!r} in the second"
    return None


def _tokenizer_files(folder: Path) -> dict[str, bytes]:
    return small_files(folder, is_tokenizer_file)


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """Load the tokenizer whose files lie in `folder`, if there are any."""
    files = _tokenizer_files(folder)
    if not files:
        return None
    config = files.get(CONFIG, b"")
    has_added_tokens = re.search(rb'"id": ?256', files.get(RULES, b""))  # The bytes end at 255.
    is_extended = len(files) > 2 or b"chat_template" in config or has_added_tokens
    if _BYTES_MARK in config and not is_extended:
        return ByteTokenizer()
    return HFTokenizer(folder, files)
