"""`fit`, and the run folder that it keeps."""

from functrain.io._files import write_json
from functrain.run._fit import Result, fit
from functrain.run._folder import RunConfig, check_folder
from functrain.run._loggers import Logger, TensorBoard, Wandb
from functrain.run._metrics import load_metrics
from functrain.run._report import report

__all__ = [
    "Logger", "Result", "RunConfig", "TensorBoard", "Wandb", "check_folder", "fit", "load_metrics", "report",
    "write_json",
]  # fmt: skip
