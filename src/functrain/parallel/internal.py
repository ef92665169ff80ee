"""What the other packages use, and users should not."""

from functrain.parallel._heap import kept_heap
from functrain.parallel._paged import TYPES, Paged, as_bytes, is_paged, page, paged_file, resident
from functrain.parallel._shards import from_own, own_span, spread
from functrain.parallel._together import in_turns, largest
