import json

import pytest
import torch

import functrain as ft
from helpers import assert_close, assert_same_bits, batch, bundle_of, rows_of


def gradient(objective, params, rows):
    return ft.autodiff.value_and_grad(lambda own: (lambda x: (x[0], x[2].metrics))(objective(own, rows)), params)


def test_with_every_token_kept_it_is_the_live_teachers_loss_and_gradient(tmp_path):
    student, teacher, rows = bundle_of("granite"), bundle_of("gpt2"), batch()
    rows["weights"][::2, 5:], rows["weights"][1] = 0, 0
    taught = ft.data.with_top_logits(ft.data.from_batches([rows]), teacher, tmp_path / "top", batches=1, top=256)
    live = gradient(ft.losses.distillation(student.model, teacher.model, teacher.params, 0.7), student.params, rows)
    assert_close(gradient(ft.losses.kept_distillation(student.model, 0.7), student.params, taught(None)[0]), live, 5e-3)


def test_a_row_is_computed_once_and_one_that_was_not_is_refused(tmp_path, monkeypatch):
    teacher, rows = bundle_of("llama"), batch()
    source = ft.data.from_batches([rows, {name: x.flip(0) for name, x in rows.items()}, batch(1)])
    ft.data.with_top_logits(source, teacher, tmp_path / "top", batches=1, top=3)
    monkeypatch.setattr("functrain.data._teacher.top_logits", None)
    taught = ft.data.with_top_logits(source, teacher, tmp_path / "top", batches=2, top=3)
    expected = teacher.model.apply(teacher.params, rows["inputs"]).topk(3).indices
    assert torch.equal(taught({"batches": 1})[0]["teacher_ids"], expected.flip(0))
    with pytest.raises(ft.InputError, match="other batches"):
        taught({"batches": 2})


def test_a_command_distils_from_a_kept_teacher_and_resumes(cli, refused, corpus, tmp_path):
    ft.save(tmp_path / "teacher", bundle_of("gpt2"))
    words = ("pretrain --model tiny-llama --steps 12 --lr 0.01 --length 16 --teacher-top 8 --data", corpus)
    assert "needs a --teacher" in refused(*words, "--out", tmp_path / "whole")
    for run, stop in (("whole", ""), ("parts", "--stop-at 5"), ("parts", "")):
        cli(*words, "--teacher", tmp_path / "teacher", stop, "--out", tmp_path / run)
    assert_same_bits(ft.load(tmp_path / "parts").params, ft.load(tmp_path / "whole").params)
    assert rows_of(tmp_path / "whole")[-1]["kl"] < rows_of(tmp_path / "whole")[0]["kl"] - 0.2


def test_an_adapter_with_a_kept_teacher_resumes(cli, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": f"Say {n}", "completion": f"{n}"} for n in range(9)]))
    words = f"finetune --model tiny-llama --steps 4 --lora-rank 2 --teacher-top 4 --data {tmp_path}/a.json"
    words += f" --out {tmp_path}/run"
    cli(words, "--teacher self --stop-at 2")
    assert "from step 2" in cli(words, "--teacher self").err
    (tmp_path / "fresh.json").write_text(json.dumps(ft.models.SIZES["tiny-llama"]))
    assert "would have fresh weights" in cli(words + "2", "--teacher", tmp_path / "fresh.json", status=2).err


def test_a_file_that_another_teacher_wrote_does_not_teach(tmp_path):
    rows = batch()
    for family, top in (("llama", 3), ("gpt2", 3), ("gpt2", 5)):
        teacher = bundle_of(family)
        taught = ft.data.with_top_logits(ft.data.from_batches([rows]), teacher, tmp_path / "top", batches=1, top=top)
        expected = teacher.model.apply(teacher.params, rows["inputs"]).topk(top).indices
        assert torch.equal(taught(None)[0]["teacher_ids"], expected)
