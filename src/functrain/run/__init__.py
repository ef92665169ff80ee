"""`fit`, and the run folder that it keeps."""

from functrain.io._files import write_json
from functrain.run._fit import Result, fit
from functrain.run._folder import RunConfig, check_folder, fingerprint, first_options, read_config
from functrain.run._loggers import Logger, TensorBoard, Wandb
from functrain.run._memory import Memory, estimate_memory
from functrain.run._meter import Meter, known_peak
from functrain.run._metrics import load_metrics
from functrain.run._record import Columns
from functrain.run._report import report
from functrain.run._stages import Stage, current_stage, finished_stages

__all__ = [
    "Columns", "Logger", "Memory", "Meter", "Result", "RunConfig", "Stage", "TensorBoard", "Wandb", "check_folder",
    "current_stage", "estimate_memory", "fingerprint", "finished_stages", "first_options", "fit", "known_peak",
    "load_metrics", "read_config", "report", "write_json",
]  # fmt: skip
