"""What the other packages use, and users should not."""

from functrain.data._own_text import cached_bytes, rows_written_at_once
