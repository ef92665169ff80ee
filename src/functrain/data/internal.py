"""What the other packages use, and users should not."""

from functrain.data._own_text import rows_written_at_once
