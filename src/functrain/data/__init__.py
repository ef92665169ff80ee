"""From text to batches. The batch at a step depends on the data and the seed alone."""

from functrain.data._prepare import Data, prepare, windows
from functrain.data._sources import from_batches
from functrain.data._text import Text
from functrain.data._write_shards import write_shards

__all__ = ["Data", "Text", "from_batches", "prepare", "windows", "write_shards"]
