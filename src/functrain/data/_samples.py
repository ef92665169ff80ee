"""A model can sample its own calibration data, so that any model can be calibrated with no data at hand."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from functrain import parallel, random
from functrain._files import write_text
from functrain._runtime.heap import kept_heap
from functrain.data._documents import IGNORED
from functrain.data._held_out import content_hash
from functrain.data._openings import Openings, Row
from functrain.evaluate._generate import for_writing
from functrain.losses import Batch, token_batch
from functrain.models import Bundle, Cache
from functrain.progress import bar
from functrain.random import Key
from functrain.text._tokenizer import Tokenizer
from functrain.tree import Params, checksum

_ROWS_AT_ONCE = 64
_LARGEST_CACHE = 1 << 31  # bytes


def own_windows(
    bundle: Bundle,
    count: int,
    length: int,
    *,
    key: Key | int = 0,
    batch_size: int = 1,
    most_written: int | None = None,
    room: float = math.inf,
    progress: bool = False,
) -> list[Batch]:
    """Sample `count` windows of `length` tokens from the model, at temperature 1 and seeded by `key`.

    Each text starts with one of about a hundred varied openings of a few words, and when it ends, the next starts with
    another. So the windows stay general, even if the model was tuned for one job. With a chat template, half of them
    start at the user's turn, and the model samples both sides of one exchange. The openings are no targets.

    With `most_written`, a window is limited to that many tokens after the chat template's leading tokens. `room` is the
    number of bytes that may be used to sample faster: for the KV cache of many rows at once, and for keeping a paged
    model's weights in memory.

    >>> own_windows(ft.load("tiny-llama"), 3, 16)[0]["inputs"].shape
    torch.Size([1, 15])
    """
    if most_written:
        length = min(length, max(1, len(Openings(bundle, length).template)) + most_written)
    sampler = _Sampler(bundle, [(count, key)], length, room)
    id_parts, flag_parts = zip(*sampler.sample(sampler.parts, progress), strict=True)
    is_sampled = torch.cat(flag_parts)
    windows = token_batch(torch.cat(id_parts))
    windows["weights"] *= is_sampled[:, 1:]
    starts = range(0, count, batch_size)
    return [{name: leaf[start : start + batch_size] for name, leaf in windows.items()} for start in starts]


def write_own_text(bundle: Bundle, file: str | Path, count: int, length: int, *, key: Key | int = 0) -> None:
    """Write `own_windows` as JSONL that `prepare` reads: a document for each, with `input_ids`, `labels` and `text`.

    To pack the rows as windows of text, and not take each as a record, read `Text(file, column="input_ids")`.

    Rows are sampled in batches of at most 64, and each batch is saved as soon as it is done. If the process is killed,
    repeating the call resumes from the saved batches and gives the same file. The file appears only when it is
    complete, and repeating the call then does nothing.
    """
    write_own_texts(bundle, {file: (count, key)}, length)


def write_own_texts(bundle: Bundle, files: Mapping[str | Path, tuple[int, Key | int]], length: int) -> None:
    """Do what `write_own_text` does for several `files`, each with its count and key, of rows of `length` tokens.

    The rows of all files are sampled in the same batches, which is faster. Each row is still drawn from the key of its
    own file, and goes to that file alone.
    """
    weights = checksum(bundle.params)
    texts: list[_Text] = []
    for file, (count, key) in files.items():
        job = content_hash(repr((length, random.key(key).tolist(), weights)).encode())
        start = texts[-1].rows.stop if texts else 0
        texts.append(_Text(Path(file), range(start, start + count), f"{job:x}"))
    unfinished = [text for text in texts if not parallel.once(_is_done)(text)]
    if not unfinished:
        return

    # The parts do not depend on which files are done, so that a resumed call samples the same batches.
    sampler = _Sampler(bundle, list(files.values()), length)
    folder = texts[0].parts_folder
    job_of_all = content_hash(repr([(text.job, text.rows) for text in texts]).encode())
    prefix = texts[0].job if len(texts) == 1 else f"{job_of_all:x}"
    part_files = {
        part: folder / f"{prefix}-{part.start}-{part.stop}.jsonl"
        for part in sampler.parts
        if any(_overlap(part, text.rows) for text in unfinished)
    }
    parallel.once(folder.mkdir)(parents=True, exist_ok=True)
    missing = [part for part, file in part_files.items() if not parallel.once(_is_whole)(file, len(part))]
    for part, (ids, is_sampled) in zip(missing, sampler.sample(missing, progress=True), strict=True):
        lines = [_line(*row, bundle.tokenizer) for row in zip(ids, is_sampled, strict=True)]
        parallel.once(write_text)(part_files[part], "".join(lines))
    for text in unfinished:
        parallel.once(_join)(part_files, text)
    for text in texts:
        parallel.once(shutil.rmtree)(text.parts_folder, ignore_errors=True)


class _Text(NamedTuple):
    """This is one file of sampled text."""

    file: Path
    rows: range
    """These are its places among the rows of all files."""
    job: str
    """This is a hash of the weights, the key and the length."""

    @property
    def parts_folder(self) -> Path:
        return self.file.with_name(f".{self.file.name}.parts")

    @property
    def receipt_file(self) -> Path:
        return self.file.with_name(f".{self.file.name}.done")

    def receipt(self) -> str:
        """Return the job that wrote the file, and a hash that shows any later change to the file."""
        return f"{self.job} {len(self.rows)} {content_hash(self.file.read_bytes()):x}"


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _cached_bytes(bundle: Bundle, length: int) -> int:
    """Return the size of one row's keys and values, in fp32."""
    return 4 * bundle.model.cached_numbers(bundle.params) * length


def _rows_at_once(bundle: Bundle, length: int, room: float = math.inf) -> int:
    return max(1, min(_ROWS_AT_ONCE, int(min(room, _LARGEST_CACHE)) // _cached_bytes(bundle, length)))


class _Sampler:
    """A `_Sampler` samples windows in parts, each of which is a range of rows that are sampled as one batch.

    A part's tokens do not depend on the other parts, so any part can be sampled again with the same key.
    """

    def __init__(
        self, bundle: Bundle, texts: Sequence[tuple[int, Key | int]], length: int, room: float = math.inf
    ) -> None:
        """Each of the `texts` is a number of rows, and their key."""
        self._bundle = bundle
        self._length = length
        self._openings = Openings(bundle, length)
        token_draws = []
        opening_draws = []
        for rows, key in texts:
            token_draws.append(random.uniform(random.key(key), (rows, length - 1)))
            opening_draws.append(random.uniform(random.fold_in(random.key(key), "openings"), (rows, length + 1)))
        self._token_draws = torch.cat(token_draws)
        self._opening_draws = torch.cat(opening_draws)
        count = len(self._token_draws)
        at_once = min(count, _rows_at_once(bundle, length, room))
        self._room_for_weights = room - at_once * _cached_bytes(bundle, length)
        self.parts = [range(start, min(start + at_once, count)) for start in range(0, count, at_once)]

    def sample(self, parts: list[range], progress: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Give each part's ids, and whether each of them was sampled."""
        if not parts:
            return
        params = for_writing(self._bundle.model, self._bundle.params, self._room_for_weights)
        with bar("Sampling", len(parts) * (self._length - 1), visible=progress) as advance:
            for part in parts:
                rows = [Row(self._openings, self._opening_draws[place].tolist()) for place in part]
                self._fill(rows, params, self._token_draws[part.start : part.stop], advance)
                ids = torch.tensor([row.ids for row in rows])
                is_sampled = torch.tensor([row.is_sampled for row in rows])
                yield parallel.from_first(ids), parallel.from_first(is_sampled)

    @torch.no_grad()
    def _fill(self, rows: list[Row], params: Params, draws: Tensor, advance: Callable[[], object]) -> None:
        model = self._bundle.model
        device = model.placed_like(params).device
        cache = Cache(torch.zeros(len(rows), dtype=torch.int64, device=device), self._length)
        with kept_heap(params):
            for draw in draws.to(device).T:
                latest = torch.tensor([row.ids[-1:] for row in rows], device=device)
                tokens = random.choice(model.extend(params, latest, cache).softmax(1), draw)
                for row, token in zip(rows, tokens.tolist(), strict=True):
                    row.extend(token)
                advance()


def _line(tokens: Tensor, is_sampled: Tensor, tokenizer: Tokenizer | None) -> str:
    ids = tokens.tolist()
    labels = tokens.masked_fill(~is_sampled, IGNORED).tolist()
    text = tokenizer.decode(ids) if tokenizer else None
    if tokenizer and tokenizer.eos is not None:  # Packing would otherwise add an EOS, and shift every later window.
        ids[-1] = tokenizer.eos
        labels[-1] = IGNORED
    return json.dumps({"input_ids": ids, "labels": labels, "text": text}) + "\n"


def _is_whole(part: Path, rows: int) -> bool:
    """Tell whether the file has `rows` valid JSON lines. A machine crash can truncate it, or leave zeros in it."""
    try:
        return len([json.loads(line) for line in part.read_bytes().splitlines()]) == rows
    except (FileNotFoundError, ValueError):
        return False


def _join(part_files: Mapping[range, Path], text: _Text) -> None:
    lines = []
    for part, file in part_files.items():
        if places := _overlap(part, text.rows):
            lines_of_part = file.read_text(encoding="utf-8").splitlines(keepends=True)
            lines += [lines_of_part[place - part.start] for place in places]
    text.file.parent.mkdir(parents=True, exist_ok=True)
    write_text(text.file, "".join(lines))
    write_text(text.receipt_file, text.receipt())


def _is_done(text: _Text) -> bool:
    if not (text.file.exists() and text.receipt_file.exists()):
        return False
    return text.receipt_file.read_text(encoding="utf-8") == text.receipt()
