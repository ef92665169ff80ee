"""The model that --teacher names."""

from __future__ import annotations

import math
from dataclasses import replace

import functrain as ft
from functrain import InputError
from functrain_recipes.options.model import in_compute_type, is_fresh, require_finite, with_settings
from functrain_recipes.options.training import TrainOptions


def load_teacher(options: TrainOptions, student: ft.Bundle) -> ft.Bundle | None:
    """Return the model of --teacher. Call it before training starts, which overwrites the student's weights."""
    if options.teacher is None:
        return None
    if options.teacher == "self":
        teacher = in_compute_type(student)
        copies = {name: leaf.clone() for name, leaf in teacher.params.items() if leaf is student.params.get(name)}
        return replace(teacher, params=teacher.params | copies)
    if is_fresh(options.teacher):
        raise InputError(f"--teacher {options.teacher} would have fresh weights. Name a trained model, or self.")
    teacher = ft.load(options.teacher, device=options.loader.torch_device(), shard=options.shard)
    require_finite(options.teacher, teacher)
    if teacher.tokenizer and student.tokenizer and not ft.io.same_tokens(teacher.tokenizer, student.tokenizer):
        raise InputError(
            f"The teacher {options.teacher} has another tokenizer than the model, so their ids mean different "
            "things. Name a teacher with the same tokenizer, or self."
        )
    if (teacher.model.positions or math.inf) < (options.length or 0):
        raise InputError(f"--length is {options.length}, and the teacher has {teacher.model.positions} positions.")
    return in_compute_type(with_settings(teacher, dtype=options.loader.torch_dtype()))
