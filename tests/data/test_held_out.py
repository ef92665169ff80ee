"""Held-out data is never trained on, and is a fair sample."""

import json
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain.data import Text
from helpers import CONFIGS, assert_same_bits, bundle_of, read_json

BYTES = ft.io.load_tokenizer("bytes")


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def record(number, answer="ok"):
    return {"prompt": f"<{number:04d}>", "completion": answer}


def document(number):
    return {"text": f"<{number:04d}>" * (8 + number % 5)}


def texts(batches):
    """Each row, up to its last target."""
    rows = []
    for batch in batches:
        for inputs, targets, weights in zip(batch["inputs"], batch["targets"], batch["weights"], strict=True):
            end = int(weights.nonzero().max()) + 1
            rows.append(bytes([*inputs[:end].tolist(), int(targets[end - 1])]).decode())
    return rows


def numbers(batches):
    return {int(number) for text in texts(batches) for number in re.findall(r"<(\d{4})>", text)}


def trained_on(data):
    return data.leading(data.rows or 2000)


def prepared(text, **how):
    return ft.data.prepare(text, BYTES, **{"length": 24, "batch_size": 1, "eval_windows": 1000} | how)


PAIRS = st.tuples(st.integers(0, 40), st.sampled_from(["Yes", "No", "Maybe"]))


@settings(max_examples=60, deadline=None)
@given(st.lists(PAIRS, max_size=120), st.integers(1, 3), st.randoms(use_true_random=False), st.integers(0, 9))
def test_no_held_out_record_is_trained_on_whatever_the_repeats_and_the_order(pairs, copies, shuffler, seed):
    pairs = [*pairs, (41, "Yes"), (42, "No")]
    repeated = pairs * copies + pairs[::3]
    shuffler.shuffle(repeated)
    with tempfile.TemporaryDirectory() as folder:
        data = prepared(write(Path(folder, "a.jsonl"), (record(*pair) for pair in repeated)), seed=seed)
        plain = prepared(write(Path(folder, "b.jsonl"), (record(*pair) for pair in sorted(set(pairs)))))
    held, trained = numbers(data.held_out), numbers(trained_on(data))
    assert held and not held & trained and held | trained == {number for number, _ in pairs}
    assert not held & numbers(data.calibration(1000))
    assert data.rows == sum(number in trained for number, _ in repeated)
    assert_same_bits(data.held_out, plain.held_out)


def test_records_whose_answers_take_turns_are_sampled_fairly(tmp_path):
    data = prepared(write(tmp_path / "a.jsonl", (record(n, ["Yes", "No"][n % 2]) for n in range(1000))))
    assert data.rows == 950
    assert 15 <= sum("Yes" in text for text in texts(data.held_out)) <= 35
    data = prepared(str(tmp_path / "a.jsonl"), eval_windows=0)
    assert 15 <= sum("Yes" in text for text in texts(data.calibration(50))) <= 35


def test_a_prompt_that_many_records_share_does_not_hold_them_all_out(tmp_path):
    rows = [{"prompt": ["Hi", "Hello"][n % 2], "completion": f"<{n:04d}>"} for n in range(200)]
    for name, part in (("two.jsonl", rows), ("one.jsonl", rows[:20:2])):
        data = prepared(write(tmp_path / name, part * 2))
        held = numbers(data.held_out)
        assert len(held) == -(-len(part) // 20) and not held & numbers(trained_on(data))


def test_one_record_is_refused_however_often_it_is_repeated(tmp_path):
    with pytest.raises(ft.InputError, match="single record"):
        prepared(write(tmp_path / "a.jsonl", [record(1)] * 40))


KINDS = {
    "records": (record, False, True),
    "documents": (document, False, True),
    "unpacked": (document, False, False),
    "stream": (document, True, True),
}


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    """Writes the rows with these numbers, and prepares data of that kind."""
    row, streaming, pack = KINDS[request.param]

    class Kind:
        def write(self, name, numbers):
            return write(tmp_path / name, map(row, numbers))

        def prepare(self, name, **how):
            return prepared(Text(tmp_path / name, streaming=streaming), pack=pack, **how)

    return Kind()


def test_the_held_out_rows_depend_on_the_content_alone(kind):
    shuffled = random.Random(0).sample(list(range(200)) * 2, 400)
    kind.write("a.jsonl", range(200))
    kind.write("b.jsonl", shuffled)
    plain, data = kind.prepare("a.jsonl"), kind.prepare("b.jsonl", seed=5)
    assert texts(data.held_out) == texts(plain.held_out)
    assert not numbers(data.held_out) & numbers(trained_on(data))
    assert max(numbers(data.held_out)) > 100 > min(numbers(data.held_out))


def test_every_command_gets_one_split_and_the_leading_rows_of_one_order(kind):
    kind.write("a.jsonl", range(200))
    everything = kind.prepare("a.jsonl")
    for how in ({"eval_windows": 2}, {"eval_windows": 5}):
        data = kind.prepare("a.jsonl", **how)
        assert texts(data.held_out) == texts(everything.held_out)[: how["eval_windows"]]
        assert texts(trained_on(data)) == texts(trained_on(everything))
    longer = kind.prepare("a.jsonl", length=100)
    assert not numbers(longer.held_out) & numbers(trained_on(everything))


def test_a_stream_holds_out_what_the_same_data_does_when_it_is_read_whole(tmp_path):
    file = write(tmp_path / "a.jsonl", map(document, range(200)))
    assert_same_bits(prepared(Text(file, streaming=True)).held_out, prepared(file).held_out)


def test_a_long_stream_skips_later_copies_of_what_it_holds_out(tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.data._split_documents._START_OF_STREAM", 3000, raising=False)
    file = write(tmp_path / "a.jsonl", map(document, [*range(200), *range(200)]))
    data = prepared(Text(file, streaming=True), eval_windows=4)
    held, trained = numbers(data.held_out), numbers(trained_on(data))
    assert max(held) < 60 and not held & trained and len(trained) > 190


@pytest.mark.parametrize("streaming", [False, True])
def test_each_long_document_gives_its_end_and_so_do_its_copies(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.data._readers.PIECE", 100)
    for name, first in (("a.txt", 0), ("copy of a.txt", 0), ("b.txt", 1000)):
        (tmp_path / name).write_text("".join(f"<{number:04d}>\n" for number in range(first, first + 1000)))
    data = prepared(Text(tmp_path, streaming=streaming))
    held, trained = numbers(data.held_out), numbers(trained_on(data))
    ends = {*range(950, 1000), *range(1950, 2000)}
    assert held <= ends and min(held) < 1000 < max(held)
    assert not trained & ends and len(trained) > 1500


def test_training_leaves_out_all_that_the_evaluation_data_repeats(kind, tmp_path):
    kind.write("train.jsonl", range(100))
    test = kind.write("test.jsonl", range(80, 120))
    data = kind.prepare("train.jsonl", eval_text=test, eval_windows=2)
    assert numbers(trained_on(data)) == set(range(80)) and min(numbers(data.held_out)) == 80


def test_evaluation_data_that_is_the_training_data_is_split(kind):
    file, copy = kind.write("a.jsonl", range(100)), kind.write("copy.jsonl", reversed(range(100)))
    usual = kind.prepare("a.jsonl")
    for same in (file, copy):
        data = kind.prepare("a.jsonl", eval_text=same)
        assert (texts(data.held_out), texts(trained_on(data))) == (texts(usual.held_out), texts(trained_on(usual)))


def test_evaluation_data_that_includes_all_training_data_is_refused(kind, tmp_path):
    kind.write("d/train.jsonl", range(50))
    kind.write("d/test.jsonl", range(50, 100))
    with pytest.raises(ft.InputError, match=r"includes all of .*train\.jsonl"):
        kind.prepare("d/train.jsonl", eval_text=str(tmp_path / "d"))


def test_an_evaluation_file_of_another_kind_is_left_out_of_a_folder_and_a_glob(tmp_path):
    write(tmp_path / "d/train.jsonl", map(record, range(50)))
    (tmp_path / "d/a test.txt").write_text("<9999>" * 20)
    (tmp_path / "link.txt").symlink_to(tmp_path / "d/a test.txt")
    for name in ("d", "d/*"):
        data = prepared(str(tmp_path / name), eval_text=str(tmp_path / "link.txt"))
        assert (numbers(trained_on(data)), numbers(data.held_out)) == (set(range(50)), {9999})
        assert not data.on_records


def test_a_filter_may_tell_the_evaluation_rows_of_one_file(tmp_path):
    file = write(tmp_path / "a.jsonl", (record(n) | {"part": "test" if n < 7 else "train"} for n in range(50)))
    data = prepared(file, eval_text=Text(file, where={"part": "test"}))
    assert (numbers(data.held_out), numbers(trained_on(data))) == (set(range(7)), set(range(7, 50)))
    assert data.on_records


def test_a_mixture_keeps_the_held_out_part_out_of_its_other_sources(kind):
    kind.write("a.jsonl", range(100))
    kind.write("b.jsonl", range(150))
    first, other = kind.prepare("a.jsonl"), kind.prepare("b.jsonl", eval_windows=0)
    for parts in ([first, other], [first, ft.data.mix([other, other], [1, 1])]):
        mixture = ft.data.mix(parts, [1, 1])
        trained = numbers(mixture.leading(1500))
        assert not numbers(mixture.held_out) & trained and trained >= set(range(100, 149))


def shard(file, ids):
    np.asarray(ids, "<u2").tofile(file)
    return str(file)


def ids_of(batches):
    return {token for batch in batches for name in ("inputs", "targets") for token in batch[name].flatten().tolist()}


def test_shards_are_cut_at_one_token_for_every_length_and_in_every_copy(tmp_path):
    for name in ("a.bin", "b.bin"):
        shard(tmp_path / name, range(2000))
    for length in (7, 64):
        data = ft.data.prepare(str(tmp_path), None, length=length, batch_size=1, eval_windows=99)
        assert min(ids_of(data.held_out)) == 1900 > max(ids_of(trained_on(data))) > 1900 - length - 1


def test_an_evaluation_shard_is_left_out_of_its_folder_and_of_a_mixture(tmp_path):
    train, test = shard(tmp_path / "a.bin", range(500)), shard(tmp_path / "test.bin", range(500, 900))
    how = {"length": 10, "batch_size": 1}
    data = ft.data.prepare(str(tmp_path), None, eval_text=test, **how)
    other = ft.data.prepare(str(tmp_path), None, eval_windows=0, **how)
    mixture = ft.data.mix([ft.data.prepare(train, None, eval_text=test, **how), other])
    assert max(ids_of(trained_on(data)) | ids_of(mixture.leading(300))) < 500 == min(ids_of(data.held_out))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ft.save(folder, bundle_of(CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 96}))
    return folder


COMMANDS = {
    "pretrain": "--steps 2 --batch-size 2",
    "finetune": "--steps 2 --batch-size 2",
    "diagnose": "--steps 2 --batch-size 2",
    "connectome": "--steps 1 --batch-size 2 --num-generations 1",
    "prune-train": "--steps 4 --batch-size 2 --calib-size 4 --lr 0.001",
    "shrink": "-s 50 -k 1 --steps 2 --batch-size 2 --calib-size 4",
    "compress": "--pattern 2:4 --calib-size 4",
    "quantize": "--format q4_0 --calib-size 4",
}


def test_every_command_that_takes_evaluation_data_is_listed(cli):
    names = re.findall(r"^\s+([a-z][a-z-]+)\s\s", cli("--help").out, re.MULTILINE)
    assert {name for name in names if "--eval-data" in cli(name, "--help").out} == set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("sources", ["d", "d/train.jsonl d/*.jsonl"])
def test_no_command_learns_from_evaluation_data_in_its_folder(command, sources, model, cli, tmp_path, monkeypatch):
    """The weights are the same, bit for bit, as if the test file lay elsewhere."""
    weights = []
    for place, test in (("inside", "d/test.jsonl"), ("outside", "test.jsonl")):
        (tmp_path / place).mkdir()
        monkeypatch.chdir(tmp_path / place)
        write(Path("d/train.jsonl"), (record(n, str(n * n)) for n in range(12)))
        write(Path(test), (record(n, str(n * n)) for n in range(100, 130)))
        flags = f"--length 24 --eval-windows 4 --data {sources} --eval-data {test} --out run --model"
        cli(command, COMMANDS[command], flags, model)
        weights.append(ft.load("run").params)
    assert_same_bits(*weights)


@pytest.mark.parametrize("row", [record, document])
def test_quantize_starts_from_the_loss_that_shrink_ended_with(row, model, cli, tmp_path):
    shared = ("--length 24 --calib-size 4 --data", write(tmp_path / "a.jsonl", map(row, range(80))))
    cli("shrink --target-mlp-dim 64 -k 1 --steps 2 --model", model, *shared, "--out", tmp_path / "small")
    cli("quantize --format q8_0 --seed 3 --model", tmp_path / "small", *shared, "--out", tmp_path / "q")
    ended, started = read_json(tmp_path / "small/summary.json"), read_json(tmp_path / "q/summary.json")["before"]
    assert started["eval/loss"] == pytest.approx(ended["eval/loss"], rel=1e-5)


def test_a_conversation_of_several_rows_falls_on_one_side_though_all_open_alike(tmp_path):
    """This template shows an answer another way once it is history, so each answer has a row of its own."""
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}{% if m.role == 'assistant' and loop.last %}!{% endif %}"
        "{{ m.content }};{% endfor %}{% if add_generation_prompt %}a!{% endif %}"
    )
    tokenizer = ft.load("tiny-llama").with_chat_template(str(tmp_path / "t.jinja")).tokenizer
    lines = []
    for n in range(100, 200):
        contents = ["Hello", "Hi", f"Order {n}?", f"id {n}", "thanks", "ok"]
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
        lines.append(json.dumps({"messages": turns}))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    data = ft.data.prepare(str(tmp_path / "chats.jsonl"), tokenizer, length=64, batch_size=1, eval_windows=99)

    def texts(batches):
        return [tokenizer.decode(row.tolist()) for batch in batches for row in batch["inputs"]]

    held_out, trained = texts(data.held_out), texts(data.leading(data.rows))
    orders = [set(re.findall(r"\d+", " ".join(side))) for side in (held_out, trained)]
    assert len(orders[0]) == 5 and not orders[0] & orders[1] and not set(held_out) & set(trained)
