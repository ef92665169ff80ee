"""What the other packages use, and users should not."""

from functrain.train._batch_loss import BatchLoss
from functrain.train._donated import retire
from functrain.train._edit import TimedEdit
from functrain.train._loop import as_source, unread_steps
from functrain.train._rewrite import Owner, rewritten
from functrain.train._state import Metrics
