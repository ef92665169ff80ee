"""`fit`, and the run folder that it keeps.

>>> step = ft.make_step(lambda x, batch, key: ((x - batch).square().sum(), 1), ft.optim.sgdm(0.25, beta=0.0))
>>> source, state = ft.data.from_batches([torch.tensor([4.0])]), step.init(torch.zeros(1))
>>> fit(step, state, source, steps=3, out="run", config={"lr": 0.25}, stop_at=1).finished
False
>>> fit(step, state, source, steps=3, out="run", config={"lr": 0.25}).state.params  # it resumes
tensor([3.5000])
>>> load_metrics("run")["loss"].tolist(), read_config("run/config.json")["options"]["lr"], report("run").name
([16.0, 4.0, 1.0], 0.25, 'report.html')
"""

from functrain._files import write_json
from functrain.run._answers import Answer, answer_records, score_answers
from functrain.run._best import best_checkpoint
from functrain.run._compare import compare
from functrain.run._config import RunConfig, check_folder, edited_options, first_options, read_config
from functrain.run._fit import Result, fit
from functrain.run._folder import locked
from functrain.run._judge import Judge, held_out_figures
from functrain.run._loggers import Logger, TensorBoard, Wandb
from functrain.run._memory import Memory, estimate_inference_memory, estimate_memory
from functrain.run._meter import Meter, known_peak
from functrain.run._metrics import load_metrics
from functrain.run._one_shot import one_shot
from functrain.run._record import Columns
from functrain.run._report import report
from functrain.run._several import one_shot_each
from functrain.run._stages import Stage, Stopped, blocks_folder, current_stage, finished_stages
from functrain.run._trial import safe_lr
from functrain.run._untrained import with_original_settings
from functrain.tree import checksum, fingerprint

__all__ = [
    "Answer",
    "Columns",
    "Judge",
    "Logger",
    "Memory",
    "Meter",
    "Result",
    "RunConfig",
    "Stage",
    "Stopped",
    "TensorBoard",
    "Wandb",
    "answer_records",
    "best_checkpoint",
    "blocks_folder",
    "check_folder",
    "checksum",
    "compare",
    "current_stage",
    "edited_options",
    "estimate_inference_memory",
    "estimate_memory",
    "fingerprint",
    "finished_stages",
    "first_options",
    "fit",
    "held_out_figures",
    "known_peak",
    "load_metrics",
    "locked",
    "one_shot",
    "one_shot_each",
    "read_config",
    "report",
    "safe_lr",
    "score_answers",
    "with_original_settings",
    "write_json",
]
