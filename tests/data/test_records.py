"""Instruction records, their batches, and the answers that models give."""

import gzip
import json
from dataclasses import replace

import pytest
import torch

import functrain as ft
from helpers import FAMILIES, assert_close, bundle_of, stock, tokens

BYTES = ft.io.load_tokenizer("bytes")
WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:"
)
WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:"
)
RECORDS = [
    {"instruction": "Name {a} date", "input": "NA", "output": "2020-01-02"},
    {"instruction": "007", "input": "", "output": 'null, é\n"x"'},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CSV = 'Name {a} date;NA;2020-01-02\r\n\r\n;;\r\n007; ;"null, é\r\n""x"""'


def read(tmp_path, content, name="records.jsonl", **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ft.data.read_records(ft.data.Text(tmp_path / name, **settings))


def texts(row):
    return BYTES.decode(row[:, 0].tolist()), bytes(row[row[:, 1] >= 0, 1].tolist()).decode()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", LINES),
        ("a.jsonl", LINES.replace('"input": ""', '"input": NaN')),
        ("a[1] b.JSON", "\ufeff" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n")),
        ("a.json", "\n" + LINES.replace("\n", "\n\n").rstrip().replace('"input": "", ', "")),
        ("a.json", LINES.replace('""', "null", 1).replace('"output"', '" Output"')),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.csv", "My records\r\nInstruction; input ;OUTPUT\r\n" + CSV),
        ("a b.Csv.GZ", gzip.compress(("Instruction;;\ninstruction;input;output\n" + CSV).encode("utf-8-sig"))),
        ("a.tsv", ("instruction;input;output\n" + CSV).replace(";", "\t")),
        ("a.csv", ("instruction;input;output\n" + CSV).replace(";", ",")),
    ],
)
def test_files_as_people_save_them_give_the_alpaca_rows(name, content, tmp_path):
    rows = ft.data.tokenize_records(read(tmp_path, content, name), BYTES, length=512).rows
    expected = [
        (form.format(**r) + r["output"], r["output"] + "\0")
        for form, r in zip((WITH_INPUT, WITHOUT_INPUT), RECORDS, strict=True)
    ]
    assert [texts(row) for row in rows] == expected


@pytest.mark.parametrize(
    "content, cause",
    [
        (LINES + '\n{"instruction": "a"}', "line 4: it has no output"),
        (LINES + '{"instruction": "a", "output": \n' + LINES, "line 3: this is not valid JSON"),
        (json.dumps([*RECORDS, {"instruction": "a", "output": 5}]), "index 2: its output is int"),
        (json.dumps([*RECORDS, "text"]), "index 2: this is str, not a record"),
        ('{"messages": [{"role": "user"}]}', r"line 1: messages\[0\] needs a role and a content"),
        ("[]", "holds no records"),
        (json.dumps({"instruction": "a \ud83d", "output": "b"}), "line 1: .* half of a character"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "role assistant. Its roles are: user"),
        (LINES.replace("00e9", "").replace("\\u", "é").encode("cp1252"), "`encoding`"),
    ],
)
def test_a_malformed_record_is_named(content, cause, tmp_path):
    with pytest.raises(ft.InputError, match=r"records\.jsonl.*" + cause):
        read(tmp_path, content)


def test_a_long_record_loses_its_input_first_and_all_is_counted(tmp_path):
    records = [
        {"instruction": "a", "input": "0123456789" * 9, "output": "answer"},
        {"instruction": "a", "output": "0123456789" * 20},
        {"instruction": "a" * 200, "output": "answer"},
        {"instruction": "a", "output": ""},
        {"instruction": "a", "input": "lost", "output": "0123456789" * 20},
        {"instruction": "a", "output": "fits"},
    ]
    found = ft.data.tokenize_records(read(tmp_path, json.dumps(records)), BYTES, length=230)
    room = 230 - len(WITH_INPUT.format(instruction="a", input="")) - 7
    assert texts(found.rows[0]) == (
        WITH_INPUT.format(instruction="a", input=records[0]["input"][:room]) + "answer",
        "answer\0",
    )
    assert len(found.rows[1]) == 230 and records[1]["output"].startswith(texts(found.rows[1])[1])
    assert (len(found.rows), found.truncated, found.dropped) == (3, 2, 3)
    with pytest.raises(ft.InputError, match="no targets left"):
        ft.data.tokenize_records(read(tmp_path, LINES), BYTES, length=100)


@pytest.mark.hub
@pytest.mark.parametrize(
    "template, end",
    [
        (None, "<|im_end|>"),
        ("{% for m in messages %}[{{ m.role }}] {{ m.content | trim }} <|endoftext|>{% endfor %}", " <|endoftext|>"),
    ],
)
def test_a_conversation_is_tokenized_whole_with_weight_on_the_answers(template, end, tmp_path):
    tokenizer = ft.io.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.stock.chat_template = template or tokenizer.stock.chat_template
    turns = [("system", "Yes."), ("user", "Yes."), ("assistant", "Yes."), ("user", "And?"), ("assistant", "No, sir")]
    messages = [{"role": role, "content": content} for role, content in turns]
    records = read(tmp_path, json.dumps({"messages": messages}))
    (row,) = ft.data.tokenize_records(records, tokenizer, length=512).rows
    assert row[:, 0].tolist() == tokenizer.stock.apply_chat_template(messages)["input_ids"]
    header = "[assistant] " if template else ""  # with no generation prompt, the model has to write it
    assert tokenizer.stock.decode(row[row[:, 1] >= 0, 1].tolist()) == f"{header}Yes.{end}{header}No, sir{end}"
    if not template:
        prompt = tokenizer.stock.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        assert ft.data.questions(records, tokenizer, room=512) == [(prompt, "No, sir", tokenizer.eos)]
    with pytest.raises(ft.InputError, match=r"line 1: .* chat template"):
        ft.data.tokenize_records(records, BYTES, length=512)


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_costs_nothing_and_the_head_sees_targets_alone(family):
    base, lengths, prompts = bundle_of(family, torch.float64), [4, 3, 30, 5], [2, 0, 11, 5]
    data, places = ft.losses.token_batch(tokens(4, 31)), torch.arange(30)
    data["weights"] *= (places >= torch.tensor(prompts)[:, None]) & (places < torch.tensor(lengths)[:, None])
    computed = set()

    def counting(params, name, x):
        computed.update([x.shape[:2].numel()] if x.ndim == 3 else [])  # an expert has some of the tokens
        return ft.models.linear(params, name, x)

    def one_by_one(params):
        logits = (base.model.apply(params, data["inputs"][row, None, :n])[0] for row, n in enumerate(lengths))
        losses = [
            torch.nn.functional.cross_entropy(x[p:], t[p : len(x)], reduction="sum")
            for x, t, p in zip(logits, data["targets"], prompts, strict=True)
        ]
        return sum(losses)

    model = replace(base.model, linear=counting)
    found = ft.autodiff.value_and_grad(
        lambda p: ft.losses.next_token(model)(p, data, None), base.params, first_order=True
    )
    assert_close(found, (one_by_one(base.params), torch.tensor(24.0), torch.func.grad(one_by_one)(base.params)))
    assert computed == {37} and len(ft.losses._objectives.head_factors(model, base.params, data, None)[0]) == 24


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "opt", "gpt_neox"])
@pytest.mark.parametrize("beams, least", [(1, 0), (1, 4), (4, 0), (3, 5)])
def test_batched_greedy_and_beam_output_equal_transformers(family, beams, least, tmp_path):
    base, stop = bundle_of(family), list(range(3, 256, 12))
    ft.save(tmp_path, base)
    theirs, prompts = stock(tmp_path), [tokens(1, n, seed=n)[0].tolist() for n in (5, 1, 9, 2, 7, 3, 12)]

    def expected(prompt, stop):
        settings = {"num_beams": beams, "min_new_tokens": least, "max_new_tokens": 14, "do_sample": False}
        ids = torch.tensor([prompt])
        whole = theirs.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=stop, pad_token_id=3, **settings)
        return [token for token in whole[0, len(prompt) :].tolist() if token not in stop]

    found = ft.evaluate.generate(
        base.model, base.params, prompts, 14, stop=stop, min_new_tokens=least, beams=beams, batch_size=5
    )
    assert found == [expected(prompt, stop) for prompt in prompts]


def test_rouge_is_stemmed_f1_and_lsum_goes_by_sentence():
    found = ft.evaluate.rouge(["Dogs barked. The cat sits.", "no"], ["The cat sits. A dog barks.", "yes"])
    expected = {"rouge1": 10 / 11, "rouge2": 6 / 9, "rougeL": 6 / 11, "rougeLsum": 10 / 11}
    assert found == pytest.approx({name: 50 * value for name, value in expected.items()})


@pytest.mark.parametrize(
    "answer, reference, expected",
    [
        ("Да, в 2020 году", "да в 2020 году.", 1),
        ("Да, в 2020", "Нет, до 2020", 1 / 3),
        ("今天下雨。", "今天下雨", 1),
        ("今天下雨", "明天下雪", 2 / 4),
        ("मैं ठीक हूँ", "में ठीक हूँ", 2 / 3),  # the first words differ in a vowel sign alone
        ("un cafe\u0301", "un café", 1),
        ("café", "cafè", 0),
    ],
)
def test_rouge_counts_the_words_of_any_script(answer, reference, expected):
    scores = ft.evaluate.rouge([answer], [reference])
    assert [scores[kind] for kind in ("rouge1", "rougeL", "rougeLsum")] == pytest.approx([100 * expected] * 3)


def test_rouge_on_ascii_is_that_of_the_rouge_score_package():
    from rouge_score.rouge_scorer import RougeScorer

    answer, reference = "It's snake_case: 3.14 was running, U.S.-made!", "it is a snake case; 3 14 runs (US made)"
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(reference, answer)
    scores = ft.evaluate.rouge([answer], [reference])
    assert [scores[kind] for kind in expected] == pytest.approx([100 * score.fmeasure for score in expected.values()])


def test_records_on_disk_give_the_batches_of_those_in_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"instruction": f"Double {n}", "output": "2" * n} for n in range(50)]))
    listed, spooled = (ft.data.read_records(str(tmp_path / "a.json"), on_disk=choice) for choice in (False, True))
    assert list(spooled) == listed and spooled[-1] == listed[-1] and spooled[3:9:2] == listed[3:9:2]
    examples = [ft.data.tokenize_records(records, BYTES, length=512) for records in (listed, spooled)]
    assert [isinstance(own.rows, list) for own in examples] == [True, False]
    one, other = (ft.data.prepare_records(own, batch_size=4) for own in examples)
    assert one.fingerprint == other.fingerprint
    assert one.source(None)[0]["inputs"].equal(other.source(None)[0]["inputs"])


def test_spaces_that_were_typed_around_a_role_or_after_each_separator_are_no_text(tmp_path):
    def turns(name, content):
        (tmp_path / name).write_text(content)
        return [(turn["role"], turn["content"]) for turn in ft.data.read_records(str(tmp_path / name))[0].messages]

    expected = [("user", "Hi"), ("assistant", "Yes, here")]
    assert turns("a.csv", 'prompt, completion\nHi, "Yes, here"\n') == expected
    assert turns("b.csv", "prompt,completion\nHi, Yes\n")[1] == ("assistant", " Yes")
    messages = [{"role": f" {role.title()} ", "content": text} for role, text in expected]
    assert turns("a.json", json.dumps({"messages": messages})) == expected
