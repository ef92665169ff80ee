"""Training has one state, one step that maps a state to the next, and one loop that repeats the step."""

from functrain.train._edit import Edit, apply_edit
from functrain.train._loop import Cursor, Progress, Source, loop
from functrain.train._probe import Probe, View
from functrain.train._state import TrainState
from functrain.train._step import Step, make_step
from functrain.train._sweep import Sweep, sweep

__all__ = [
    "Cursor",
    "Edit",
    "Probe",
    "Progress",
    "Source",
    "Step",
    "Sweep",
    "TrainState",
    "View",
    "apply_edit",
    "loop",
    "make_step",
    "sweep",
]
