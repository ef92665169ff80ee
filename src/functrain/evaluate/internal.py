"""What the other packages use, and users should not."""

from functrain.evaluate._divergence import COMPARED_LOGITS
from functrain.evaluate._generate import RESIDENT, for_writing, free_text
