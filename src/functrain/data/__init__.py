"""This package turns text or instruction records into batches.

Which batch a step gets is determined only by the data and the seed.

>>> tokenizer = ft.io.load_tokenizer("bytes")
>>> _ = Path("text.txt").write_text("to be, or not to be. " * 50)
>>> data = prepare("text.txt", tokenizer, length=16, batch_size=4)
>>> batch, cursor = data.source(None)
>>> batch["inputs"].shape, len(list(windows("text.txt", tokenizer, length=100)))
(torch.Size([4, 16]), 10)
>>> from_batches([batch])(None)[0] is batch
True
>>> _ = write_shards(Text("text.txt"), tokenizer, "shards")

>>> line = '{"instruction": "Add 1 and %d.", "output": "%d"}\\n'
>>> _ = Path("sums.jsonl").write_text("".join(line % (n, n + 1) for n in range(2, 22)))
>>> records = read_records("sums.jsonl")
>>> holds_records(Text("sums.jsonl")), questions(records, tokenizer, room=256)[0].answer
(True, '3')
>>> prepare_records(tokenize_records(records, tokenizer, length=256), batch_size=4).rows
19
>>> prompt_of(records[0], tokenizer), shown(records[0], tokenizer, length=256)[0][1]
('alpaca', ('3\\x00', True))
>>> mix([prepare("sums.jsonl", tokenizer, length=256, batch_size=4), data], [3, 1]).rows
25
"""

from functrain.data._general import general_windows
from functrain.data._instructions import Examples, Question, prompt_of, questions, shown, tokenize_records
from functrain.data._lengths import longest_record
from functrain.data._mixture import mix
from functrain.data._prepare import EVAL_SPLITS, Data, prepare, prepare_records, windows
from functrain.data._records import holds_records, read_records
from functrain.data._samples import own_windows, write_own_text, write_own_texts
from functrain.data._shapes import Record
from functrain.data._sources import from_batches
from functrain.data._teacher import with_top_logits
from functrain.data._text import Text
from functrain.data._write_shards import write_shards

__all__ = [
    "EVAL_SPLITS",
    "Data",
    "Examples",
    "Question",
    "Record",
    "Text",
    "from_batches",
    "general_windows",
    "holds_records",
    "longest_record",
    "mix",
    "own_windows",
    "prepare",
    "prepare_records",
    "prompt_of",
    "questions",
    "read_records",
    "shown",
    "tokenize_records",
    "windows",
    "with_top_logits",
    "write_own_text",
    "write_own_texts",
    "write_shards",
]
