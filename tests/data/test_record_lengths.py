"""No record is cut or dropped unless that was asked for, and a huge one costs what its kept tokens do."""

import json

import pytest

import functrain as ft
from chat_templates import chat_model

BYTES = ft.io.load_tokenizer("bytes")


def records_of(folder, rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ft.data.read_records(str(folder / "a.jsonl"))


def sized(field, lengths):
    return [{"prompt": "p", "completion": "c", field: "x" * length} for length in lengths]


def test_with_no_length_every_record_is_whole(tmp_path):
    examples = ft.data.tokenize_records(records_of(tmp_path, sized("completion", [5, 3000])), BYTES)
    assert [len(row) for row in examples.rows] == [7, 3002]


@pytest.mark.parametrize("field, truncated, dropped", [("completion", 2, 0), ("input", 2, 0), ("prompt", 0, 2)])
def test_a_few_records_beyond_the_positions_are_named_and_many_are_refused(field, truncated, dropped, tmp_path, caplog):
    examples = ft.data.tokenize_records(records_of(tmp_path, sized(field, [5] * 38 + [99] * 2)), BYTES, positions=64)
    assert (examples.truncated, examples.dropped) == (truncated, dropped) and "line 39" in caplog.text
    with pytest.raises(ft.InputError, match=r"3 of 40 records do not fit in the model's 64 positions.* line 38"):
        ft.data.tokenize_records(records_of(tmp_path, sized(field, [5] * 37 + [99] * 3)), BYTES, positions=64)


def test_a_length_may_cut_any_number_of_records_but_not_drop_most(tmp_path):
    assert ft.data.tokenize_records(records_of(tmp_path, sized("input", [99] * 40)), BYTES, length=64).truncated == 40
    with pytest.raises(ft.InputError, match="38 of 40 records would be dropped"):
        ft.data.tokenize_records(records_of(tmp_path, sized("prompt", [5] * 2 + [99] * 38)), BYTES, length=64)


@pytest.mark.parametrize("template", ["chatml", "alpaca"])
@pytest.mark.parametrize("field", ["input", "output"])
def test_a_huge_record_is_tokenized_only_as_far_as_it_is_kept(field, template, tmp_path, monkeypatch):
    tokenizer, tokenized = chat_model(template, tmp_path).tokenizer, []

    def rows_for(repeats):
        records = records_of(tmp_path, [{"instruction": "Go.", "output": "Done.", field: "0123456789" * repeats}])
        return [row.tolist() for row in ft.data.tokenize_records(records, tokenizer, length=256).rows]

    expected, encode = rows_for(40), type(tokenizer.stock)._encode_plus

    def counting(self, text, *others, **settings):
        tokenized.append(len(text))
        return encode(self, text, *others, **settings)

    monkeypatch.setattr(type(tokenizer.stock), "_encode_plus", counting)
    assert rows_for(20_000) == expected
    assert 0 < max(tokenized) < 10_000


def test_records_with_one_first_prompt_have_one_group(tmp_path):
    rows = [
        {"prompt": "One  two", "completion": "a"},
        {"prompt": "b", "completion": "c", "history": [["One\ntwo ", "d"]]},
        {"prompt": "One two three", "completion": "a"},
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]},
        {"input_ids": [1, 2, 5], "labels": [-100, -100, 5]},
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
    ]
    groups = list(ft.data.tokenize_records(records_of(tmp_path, rows), BYTES).groups)
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 3, 5]


@pytest.mark.parametrize(
    "ids, labels, cause",
    [([1, 300], [1, 2], "token id 300"), ([1, 2], [-1, 2], "-1, which is no token id"), ([1, 2], [2], "list of 2")],
)
def test_a_mistake_in_a_tokenized_record_is_named(ids, labels, cause, tmp_path):
    with pytest.raises(ft.InputError, match=f"line 1.*{cause}"):
        ft.data.tokenize_records(records_of(tmp_path, [{"input_ids": ids, "labels": labels}]), BYTES, vocab=256)
