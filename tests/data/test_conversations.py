"""Every shape of record, through chat templates: the ids are transformers', and the targets what the model writes."""

import csv
import datetime
import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
from openpyxl import Workbook

import functrain as ft
from chat_templates import GEMMA, LLAMA3, QWEN3, chat_model

U, A = {"role": "user", "content": "Ping?"}, {"role": "assistant", "content": "Pong."}
SYSTEM, REPLY = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Rain"}
FUNCTION = {"name": "lookup", "arguments": {"city": "Oslo"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}]
THOUGHT = A | {"reasoning_content": "Hmm."}


def read(tmp_path, *rows, **settings):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ft.data.read_records(ft.data.Text(tmp_path / "a.jsonl", **settings))


def targets(records, tokenizer):
    return [text for row in ft.data.shown(records[0], tokenizer, length=4096) for text, target in row if target]


def written(hf, turns, end, **variables):
    """What follows each generation prompt in transformers' own rendering, through the first end token."""
    found = []
    for place in (place for place, turn in enumerate(turns) if turn["role"] == "assistant"):
        prompt = hf.apply_chat_template(turns[:place], tokenize=False, add_generation_prompt=True, **variables)
        rest = hf.apply_chat_template(turns[: place + 1], tokenize=False, **variables).removeprefix(prompt)
        found.append((prompt, rest[: rest.index(end) + len(end)]))
    return found


@pytest.mark.parametrize(
    "model, end, turns, tools",
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", [U, A, U, A], None, marks=pytest.mark.hub),
        pytest.param(
            "ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>", [U, A, REPLY, A], TOOLS,
            marks=pytest.mark.hub,
        ),
        (LLAMA3, "<|eot_id|>", [SYSTEM, U, CALL, REPLY, A], TOOLS),
        (QWEN3, "<|im_end|>", [U, THOUGHT, U, CALL | {"reasoning_content": "So."}, REPLY, A, U, THOUGHT], TOOLS),
        (GEMMA, "<end_of_turn>", [SYSTEM, U, A | {"content": " Pong.\n"}, U, A], None),
        ("chatml", "<|im_end|>", [SYSTEM, U, THOUGHT, U, CALL | {"content": "Wait."}, REPLY, A], TOOLS),
    ],
    ids=["smollm2", "granite", "llama3", "qwen3", "gemma", "chatml"],
)  # fmt: skip
def test_each_answer_is_a_target_once_behind_the_prompt_that_asks_for_it(model, end, turns, tools, tmp_path):
    tokenizer = (
        chat_model(model, tmp_path).tokenizer if "{" in model or "/" not in model else ft.io.load_tokenizer(model)
    )
    hf, records = tokenizer.stock, read(tmp_path, {"messages": turns, "tools": tools})
    rows = ft.data.tokenize_records(records, tokenizer, length=4096).rows
    assert rows[0][:, 0].tolist() == hf.apply_chat_template(turns, tools=tools)["input_ids"]
    found = [
        ("".join(text for text, _ in row[:place]), row[place][0])
        for row in ft.data.shown(records[0], tokenizer, length=4096)
        for place in range(len(row))
        if row[place][1]
    ]
    assert sorted(found) == sorted(written(hf, turns, end, tools=tools))
    assert (len(rows) > 1) == (model is QWEN3)
    (question,) = ft.data.questions(records, tokenizer, room=4096)
    asking = hf.apply_chat_template(turns[:-1], tools=tools, add_generation_prompt=True)["input_ids"]
    assert (question.prompt, hf.decode([question.end])) == (asking, end)
    opening, chatty = turns[: turns.index(U) + 1], replace(ft.load("tiny-llama"), tokenizer=tokenizer)
    assert (
        ft.io.chat_prompt(chatty, opening) == hf.apply_chat_template(opening, add_generation_prompt=True)["input_ids"]
    )


@pytest.fixture(scope="module")
def chatml():
    return ft.load("tiny-llama").with_chat_template("chatml").tokenizer


PONG, CALLED = "Pong.<|im_end|>", f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call><|im_end|>"
AS_OPENAI = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": FUNCTION | {"arguments": '{"city":"Oslo"}'}}],
}


def sharegpt(**turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns.items()]}


@pytest.mark.parametrize(
    "row, same_as, expected",
    [
        ({"messages": [U, AS_OPENAI, REPLY, A]}, [U, CALL, REPLY, A], [CALLED, PONG]),
        ({"messages": [U, A | {"thinking": "Hmm."}]}, [U, THOUGHT], ["<think>\nHmm.\n</think>\n\n" + PONG]),
        ({"messages": [U, A | {"weight": 0}, U, A | {"weight": 1}]}, [U, A, U, A], [PONG]),
        ({"messages": [U, A | {"train": False}, U, A]}, [U, A, U, A], [PONG]),
        ({"messages": [U | {"content": [{"type": "text", "text": "Ping?"}]}, A]}, [U, A], [PONG]),
        (sharegpt(human="Ping?", gpt="Pong.") | {"system": "Be brief."}, [SYSTEM, U, A], [PONG]),
        (sharegpt(human="Ping?", function_call=json.dumps(FUNCTION), observation="Rain"), [U, CALL, REPLY], [CALLED]),
        ({"prompt": "Ping?", "completion": "Pong."}, [U, A], [PONG]),
        (
            {"question": "Ping?", "input": "x", "answer": "Pong.", "tools": "hammer"},
            [U | {"content": "Ping?\n\nx"}, A],
            [PONG],
        ),
        (
            {"messages": [SYSTEM | {"content": ""}, U, A | {"role": "Assistant"}], "system": "Be brief."},
            [SYSTEM, U, A],
            [PONG],
        ),
        ({"messages": [U | {"role": "human"}, A | {"role": "gpt"}]}, [U, A], [PONG]),
        ({"messages": [SYSTEM | {"role": "developer"}, U, A]}, [SYSTEM, U, A], [PONG]),
        ({"question": "Ping?", "context": "x", "answer": "Pong."}, [U | {"content": "Ping?\n\nx"}, A], [PONG]),
        ({"prompt": [U, A, U], "completion": [A]}, [U, A, U, A], [PONG]),
        ({"Question": "Ping?", "Answer": "Pong."}, [U, A], [PONG]),
        (
            {"instruction": "Ping?", "input": "x", "output": "Pong."}
            | {"system": "Be brief.", "history": [["Ping?", "Pong."]]},
            [SYSTEM, U, A, U | {"content": "Ping?\n\nx"}, A],
            [PONG, PONG],
        ),
    ],
)  # fmt: skip
def test_each_shape_is_the_same_conversation(row, same_as, expected, chatml, tmp_path):
    records = read(tmp_path, row)
    (shown,) = ft.data.shown(records[0], chatml, length=512)
    assert "".join(text for text, _ in shown) == chatml.stock.apply_chat_template(same_as, tokenize=False)
    assert targets(records, chatml) == expected


def test_llama_factorys_tools_are_wrapped_as_openais(tmp_path):
    row = sharegpt(human="a", gpt="b") | {"tools": json.dumps([TOOLS[0]["function"]])}
    assert read(tmp_path, row)[0].variables == {"tools": TOOLS}


def test_with_no_template_a_completion_follows_its_prompt(tmp_path):
    records = read(tmp_path, {"prompt": "The sky is", "completion": " blue."})
    shown = ft.data.shown(records[0], ft.io.load_tokenizer("bytes"), length=64)
    assert shown == [[("The sky is", False), (" blue.\0", True)]]


def save_table(file, rows):
    cells = [list(rows[0]), *([x if isinstance(x, str | int) else json.dumps(x) for x in r.values()] for r in rows)]
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with file.open("w", newline="", encoding="utf-8-sig") as stream:
            csv.writer(stream, delimiter=";").writerows(cells)
    else:
        book = Workbook()
        book.active.append(["Notes on this data"])
        sheet = book.create_sheet("Data")
        for line in (["My title"], [], *cells, []):
            sheet.append(line)
        book.save(file)


@pytest.mark.parametrize("ending", ["csv", "parquet", "xlsx"])
def test_tables_give_the_records_of_json(ending, tmp_path):
    other = CALL | {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"n": 1}}}]}
    for rows, columns in (
        ([{"messages": [U, CALL], "tools": TOOLS}, {"messages": [U, other, REPLY, A], "tools": TOOLS}], {}),
        ([{"Question": "NA", "Answer": "007"}, {"Question": "é\nb", "Answer": "1.50"}], {}),
        ([{"Frage": "a", "prompt": "not this", "Antwort": "b"}], {"prompt": "frage", "completion": "Antwort"}),
    ):
        save_table(file := tmp_path / f"table.{ending}", rows)
        found, expected = (
            ft.data.read_records(ft.data.Text(file, columns=columns)),
            read(tmp_path, *rows, columns=columns),
        )
        assert [record[1:] for record in found] == [record[1:] for record in expected]
        assert ft.data.holds_records(ft.data.Text(file, columns=columns))
    assert [turn["content"] for turn in found[0].messages] == ["a", "b"]


def test_a_workbooks_plain_number_is_text_and_its_date_is_named(tmp_path):
    book = Workbook()
    for line in (["Question", "Answer", "Added"], ["6 x 7?", 42, datetime.date(2020, 1, 2)]):
        book.active.append(line)
    book.save(tmp_path / "a.xlsx")
    assert ft.data.read_records(str(tmp_path / "a.xlsx"))[0].output == "42"
    book.active.append(["When?", datetime.date(2020, 1, 2)])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ft.InputError, match="sheet 'Sheet', row 3: its answer is datetime"):
        ft.data.read_records(str(tmp_path / "a.xlsx"))


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"a": "b"}, "it has no messages, prompt or instruction, only a. A record has messages; conversations;"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference tuning is not offered"),
        ({"chosen": [U, A], "rejected": [U, A]}, "preference tuning is not offered"),
        ({"prompt": "a"}, "it has no completion"),
        (sharegpt(human="a") | {"chosen": {"value": "b"}}, "preference tuning"),
        ({"prompt": "a", "completion": "b", "label": False}, "marks a bad answer"),
        (sharegpt(human="a", robot="b"), "is from 'robot', which is none of: human, gpt"),
        ({"messages": [U | {"role": "robot"}, A]}, "is from 'robot', which is none of: human, gpt"),
        ({"question": "a", "context": ["b"], "answer": "c"}, "its context is list"),
        ({"messages": [U, A], "images": ["a.png"]}, "it has images"),
        ({"messages": [U | {"content": [{"type": "image"}]}, A]}, "not text"),
        ({"messages": [U, A | {"weight": 0.5}]}, "is to count in part"),
        ({"messages": [U, CALL | {"tool_calls": [{"name": "a", "arguments": "{"}]}]}, "as JSON"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history must be a list of pairs"),
    ],
)
def test_a_record_that_fits_no_shape_is_named(row, cause, tmp_path):
    with pytest.raises(ft.InputError, match=r"a\.jsonl, line 2") as caught:
        read(tmp_path, {"messages": [U, A]}, row)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    "template, row, cause",
    [
        (GEMMA, {"messages": [U, CALL]}, "cannot show the tool calls of turn 2"),
        (GEMMA, {"messages": [U, THOUGHT]}, "cannot show the reasoning of turn 2"),
        (GEMMA, {"messages": [U, A], "tools": TOOLS}, "cannot show its tools"),
        (GEMMA, {"messages": [U, U, A]}, "rejects it: Turns must alternate"),
        (LLAMA3, {"messages": [U, CALL | {"content": "Wait."}]}, "cannot show the text beside the tool calls"),
        (QWEN3.replace("critic", "system"), {"messages": [SYSTEM, U, A]}, "cannot show turn 1, of the role system"),
        (LLAMA3, {"messages": [U, CALL | {"tool_calls": CALL["tool_calls"] * 2}]}, "cannot show the last of the tool"),
        (
            GEMMA.replace("m.content | trim", "m.content.split('</think>')[-1]"),
            {"messages": [U, A | {"content": "<think>Hmm.</think>Pong."}]},
            "cannot show the reasoning of turn 2",
        ),
    ],
    ids=range(8),
)
def test_a_part_that_the_template_would_drop_is_named(template, row, cause, tmp_path):
    with pytest.raises(ft.InputError, match=f"line 1: The chat template {cause}"):
        ft.data.tokenize_records(read(tmp_path, row), chat_model(template, tmp_path).tokenizer, length=512)


def test_only_markers_that_are_new_to_the_model_become_tokens_and_are_trained(tmp_path):
    template = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content + eos_token }}"
    template += "{% endfor %}"
    given = chat_model(template, tmp_path)
    opened = ft.overlays.template_rows(replace(given, frozen=("embed.weight",)))
    assert given.tokenizer.size == 258 and opened.model.overlays.of("embed")[0].tokens == (256, 257)
    ft.save(tmp_path / "zephyr", ft.load("tiny-llama"))
    (tmp_path / "zephyr/chat_template.jinja").write_text(template)
    for name in ("own", str(tmp_path / "template.jinja"), str(tmp_path / "zephyr")):
        assert ft.load(tmp_path / "zephyr").with_chat_template(name).tokenizer.size == 256


def test_a_template_with_no_end_token_is_trained_to_stop_with_eos(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
    tokenizer = chat_model(template + "{% if add_generation_prompt %}assistant: {% endif %}", tmp_path).tokenizer
    (row,) = ft.data.tokenize_records(read(tmp_path, {"messages": [U, A]}), tokenizer, length=64).rows
    assert row[row[:, 1] >= 0, 1].tolist() == [*b"Pong.", tokenizer.eos]


def test_the_rows_of_one_record_are_held_out_together(tmp_path):
    rows = [{"messages": [U | {"content": f"{n:02}"}, THOUGHT, U, THOUGHT]} for n in range(21)]
    tokenizer = chat_model(QWEN3, tmp_path).tokenizer
    data = ft.data.prepare_records(ft.data.tokenize_records(read(tmp_path, *rows), tokenizer, length=512), batch_size=8)
    held = [bytes(row[6:8]).decode() for batch in data.held_out for row in batch["inputs"].tolist()]
    assert ([held.count(number) for number in set(held)], data.rows) == ([2, 2], 38)


def test_a_table_of_records_with_a_text_column_is_text_once_that_column_is_named(tmp_path):
    read(tmp_path, *[{"prompt": "a", "completion": "b", "text": "Some words to train on. " * 9}] * 30)
    assert ft.data.holds_records(ft.data.Text(tmp_path / "a.jsonl"))
    text = ft.data.Text(tmp_path / "a.jsonl", column="text")
    data = ft.data.prepare(text, ft.io.load_tokenizer("bytes"), length=16, batch_size=2)
    assert data.source(None)[0]["weights"].all() and not ft.data.holds_records(text)


def test_a_mixture_keeps_its_shares_at_every_point_and_skips_no_row(tmp_path):
    def part(letter, count):
        read(tmp_path, *({"prompt": letter, "completion": chr(48 + n)} for n in range(count)))
        how = {"length": 8, "batch_size": 1, "eval_windows": 0, "shuffle": False}
        return ft.data.prepare(str(tmp_path / "a.jsonl"), ft.io.load_tokenizer("bytes"), **how)

    parts = [part("a", 60), part("b", 10), part("c", 30)]
    for weights, shares in (([7, 2, 1], [0.7, 0.2, 0.1]), (None, [0.6, 0.1, 0.3])):
        mixture = ft.data.mix(parts, weights)
        rows = [bytes(mixture.source({"batches": n, "kept": n})[0]["inputs"][0].tolist()).decode() for n in range(50)]
        for letter, share in zip("abc", shares, strict=True):
            own = [ord(row[1]) - 48 for row in rows if row[0] == letter]
            assert own == list(range(len(own)))
            assert all(abs(sum(row[0] == letter for row in rows[:n]) - share * n) < 2 for n in range(50))
        assert [chr(batch["inputs"][0, 0]) for batch in mixture.calibration(10)].count("c") == round(10 * shares[2])
    with pytest.raises(ft.InputError, match="positive weight"):
        ft.data.mix(parts, [1, 0, 1])
