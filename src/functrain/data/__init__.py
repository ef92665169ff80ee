"""From text or instruction records to batches. The batch at a step depends on the data and the seed alone."""

from functrain.data._instructions import Examples, Question, prepare_records, questions, tokenize_records
from functrain.data._prepare import EVAL_SPLITS, Data, prepare, windows
from functrain.data._records import Record, holds_records, read_records
from functrain.data._sources import from_batches
from functrain.data._text import Text
from functrain.data._write_shards import write_shards

__all__ = [
    "EVAL_SPLITS", "Data", "Examples", "Question", "Record", "Text", "from_batches", "holds_records", "prepare",
    "prepare_records", "questions", "read_records", "tokenize_records", "windows", "write_shards",
]  # fmt: skip
