"""Readers, packing, the held-out part and sources."""

import bz2
import gzip
import json
import lzma
import socket

import pyarrow
import pyarrow.parquet
import pytest
import torch

import functrain as ft
from functrain.data import Text
from helpers import assert_same_bits

BYTES = ft.io.load_tokenizer("bytes")
TEXTS = ["007", "NA", 'Hello, "world"; a\tb', "two\nlines é", "null", " 1.50 "]


def read(path, **settings):
    return [document.content for document in Text(path, **settings).documents()]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def csv(separator=",", header="text"):
    cells = ('"{}"'.format(text.replace('"', '""')) if len(text) > 6 else text for text in TEXTS)
    return f"id{separator}{header}\n" + "".join(f"{i}{separator}{cell}\n" for i, cell in enumerate(cells))


def draw(source, count, cursor=None):
    batches = []
    for _ in range(count):
        batch, cursor = source(cursor)
        batches.append(batch)
    return batches, json.loads(json.dumps(cursor))


def strings(batches):
    return [bytes(row.tolist()).decode() for batch in batches for row in batch["inputs"]]


@pytest.fixture
def documents(tmp_path):
    (tmp_path / "docs.jsonl").write_text(jsonl({"text": f"<{i:02d}>" * (2 + i % 5)} for i in range(60)))
    return tmp_path / "docs.jsonl"


ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
FILES = {
    "a.jsonl": jsonl(ROWS).encode(),
    "a[1].jsonl": jsonl(ROWS).encode(),
    "windows.jsonl": (jsonl(ROWS) + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "gaps.jsonl": jsonl([*ROWS[:2], {"id": 9, "text": None}, {"id": 9, "text": ""}, *ROWS[2:]]).encode(),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS).encode(), mtime=0),
    "A.JSON": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(TEXTS).encode(),
    "a.csv": csv().encode(),
    "a.csv.gz": gzip.compress(csv().encode(), mtime=0),
    "excel.csv": csv(";", " Text").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": ("My export, 2026\n\n" + csv(header="content") + ",\n\n  \n").encode(),
    "a.tsv": csv("\t").encode(),
    "padded title.csv": ("Text;\n;\n" + csv(";")).encode(),
    "tabs.csv ": csv("\t", "TEXT ").rstrip("\n").encode(),
    "A.CSV.GZ": gzip.compress(csv().encode(), mtime=0),
    "a.csv.xz": lzma.compress(csv().encode()),
    "a.json.bz2": bz2.compress(b"\n " + json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "joined.jsonl": jsonl(
        [{"id": "x"}, *ROWS[:3], {"text": float("nan")}, *({"Text ": t} for t in TEXTS[3:])]
    ).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_its_text_offline(name, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    (tmp_path / "a1.jsonl").write_text(jsonl([{"text": "a decoy for the glob"}]))
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == TEXTS
    assert not attempts


@pytest.mark.parametrize("block", [1, 7, 50])
@pytest.mark.parametrize("dump", [jsonl, json.dumps, lambda rows: json.dumps(rows, indent=1)])
def test_json_is_the_same_wherever_a_block_ends(dump, block, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.data._json._BLOCK", block)
    texts = [*TEXTS, "2020-01-02", "😀" * 9]
    (tmp_path / "a.json").write_text(dump([{"n": [-float("inf"), 1.5e-9, True], "text": t} for t in texts]), "utf-16")
    assert read(tmp_path / "a.json", encoding="utf-16") == texts


def test_a_header_after_an_unnamed_index_is_no_title(tmp_path):
    (tmp_path / "a.csv").write_text(",text\n0,code\n1,b\n")
    assert read(tmp_path / "a.csv") == ["code", "b"]


def test_brackets_in_a_folder_are_literal_before_a_glob(tmp_path):
    for folder in ("export [1]", "export 1"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.jsonl").write_text(jsonl([{"text": folder}]))
    assert read(tmp_path / "export [1]/*.jsonl") == ["export [1]"]
    assert read(tmp_path / "export [0-9]/*.jsonl") == ["export 1"]


def test_parquet_folders_globs_and_filters(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"code": "b", "path": "b.py", "ok": True}]), tmp_path / "b.parquet"
    )
    (tmp_path / "a.jsonl").write_text(
        jsonl({"code": name, "path": name, "ok": "." in name} for name in ("a.py", "a.c", "a"))
    )
    for name in ("README.md", ".hidden.txt"):
        (tmp_path / name).write_text("not data")
    assert read(tmp_path) == ["a.py", "a.c", "a", "b"]
    assert read(tmp_path / "*.parquet", column="path") == ["b.py"]
    assert read(tmp_path, where={"path": "*.py", "ok": "true"}) == ["a.py", "b"]


def test_plain_text_is_one_document_a_file_in_any_named_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("é\r\n\r\n b \r\n".encode("utf-8-sig"))
    (tmp_path / "b.empty").touch()
    (tmp_path / "c").write_text("c")
    assert read(tmp_path) == ["é\n\n b \n", "c"]
    for name, content, expected in (
        ("w.txt", "é\n", ["é\n"]),
        ("w.csv", csv(), TEXTS),
        ("w.jsonl", jsonl(ROWS), TEXTS),
    ):
        for encoding in ("utf-16", "cp1252"):
            (tmp_path / name).write_text(content, encoding=encoding)
            assert read(tmp_path / name, encoding=encoding) == expected
            with pytest.raises(ft.InputError, match=rf"{name}.*`encoding`"):
                read(tmp_path / name)


def test_a_large_file_goes_in_pieces_and_stays_one_document(tmp_path, monkeypatch):
    text = "".join(f"line {i}\n" for i in range(3000))
    (tmp_path / "big.txt").write_text(text)
    monkeypatch.setattr("functrain.data._readers.PIECE", 1000)
    pieces = read(tmp_path / "big.txt")
    assert len(pieces) == 29 and all(piece.endswith("\n") for piece in pieces)
    assert strings(ft.data.windows(str(tmp_path / "big.txt"), BYTES, length=len(text))) == [text[:-1]]
    (tmp_path / "one line.txt").write_text(line := text.replace("\n", " "))
    pieces = read(tmp_path / "one line.txt")
    assert "".join(pieces) == line and len(pieces) == 29 and all(piece.startswith(" ") for piece in pieces[1:])


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", "", {}, "holds no text"),
        ("a.jsonl", "\n", {}, "a.jsonl"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', {}, "a.jsonl, line 2: this is not valid JSON"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', {}, "line 2: this is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text":\n b}]', {}, "line 3: this is not valid JSON"),
        ("a.json", '[{"text": "a"}', {}, "not valid JSON"),
        ("a.jsonl", '{"text": "a \\ud83d"}', {}, "row 1.*half of a character"),
        ("a.jsonl", '{"input_ids": [99999999999999999999]}', {}, "row 1.*not as text or token ids"),
        ("a.csv.gz", "text\nnot gzip", {}, "Cannot read .*a.csv.gz"),
        ("a.jsonl", '{"body": "a"}', {}, "no column .*'text'.* It has 'body'.*`column`"),
        ("a.jsonl", '{"text": 7}', {}, "row 1.*read as int"),
        ("a.jsonl", '{"text": "a"}', {"where": {"lang": "py"}}, "no column 'lang'.*`where`"),
        ("a.jsonl", '{"text": "a"}', {"where": {"text": "b"}}, "holds no text with text=b"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', {}, "labels must be a list of 2"),
        ("a.csv", "text\nHello, world\n", {}, "Hello, world.*double quotes"),
        ("a.csv", 'text\n"never closed\nb\nc\n', {}, "line 2 opens with a double quote"),
        ("a.csv", "id;body\n1;a\n", {"column": "story"}, "no column 'story'. It has 'id', 'body'"),
        ("a.csv", "text,text\na,b\n", {}, "two columns"),
        ("a.parquet", "not parquet", {}, "Cannot read .*a.parquet"),
        ("a.txt", "a", {"column": "text"}, "has no columns"),
        ("a.txt", "a", {"encoding": "klingon"}, "no encoding called"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(name, content, settings, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ft.InputError, match=message):
        read(tmp_path / name, **settings)


def test_hub_ids_go_to_datasets_with_their_config_split_and_streaming(tmp_path, monkeypatch):
    import datasets

    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(jsonl([{"text": split}]))
    real, calls = datasets.load_dataset, []

    def hub(name, config, streaming, revision):
        calls.append((name, config, streaming))
        return real(str(tmp_path), streaming=True)

    assert read(tmp_path, split="test") == ["test"]
    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert read("owner/name", config="en", streaming=True) == ["train"]
    assert strings(ft.data.windows("owner/name", BYTES, length=4)) == ["tes"]
    assert calls == [("owner/name", "en", True), ("owner/name", None, False)]
    with pytest.raises(ft.InputError, match=r"no split 'dev'.*train, test"):
        read("owner/name", split="dev")


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    assert read(tmp_path) == TEXTS


def test_the_builtin_text_is_the_standard_library():
    import inspect

    assert inspect.getsource(gzip) in read("builtin:python")


@pytest.mark.parametrize("streaming", [False, True])
def test_windows_are_full_cover_each_epoch_and_never_hold_held_out_documents(documents, streaming):
    def data(**settings):
        text = Text(documents, streaming=streaming)
        return ft.data.prepare(text, BYTES, length=8, batch_size=1, eval_windows=4, shuffle_buffer=20, **settings)

    in_order = strings(draw(data(shuffle=False).source, 300)[0])
    rows = next(count for count in range(20, 300) if in_order[count : count + 9] == in_order[:9])
    trained = "".join(in_order[:rows]).split("\0")[:-1]
    assert set(trained) < set(read(documents)) and len(set(trained)) == len(trained) > 50
    held = {text[at + 1 : at + 3] for text in strings(data().held_out) for at in range(6) if text[at] == "<"}
    assert held and not held & {text[1:3] for text in trained}

    batches = draw(data(seed=1).source, 2 * rows)[0]
    first, second = strings(batches[:rows]), strings(batches[rows:])
    assert sorted(first) == sorted(second) == sorted(in_order[:rows]) and first != second
    assert first != strings(draw(data(seed=2).source, rows)[0])
    assert all(torch.equal(b["inputs"][:, 1:], b["targets"][:, :-1]) and b["weights"].sum() == 8 for b in batches)
    assert_same_bits(data(seed=1).held_out, data(seed=2).held_out)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_cursor_continues_exactly_across_files_and_epochs(documents, streaming):
    documents.with_name("more.txt").write_text("some more text " * 9)

    def source():
        text = Text(documents.parent, streaming=streaming)
        return ft.data.prepare(text, BYTES, length=16, batch_size=10, eval_windows=2, shuffle_buffer=7).source

    unbroken, cursor, parts = source(), None, []
    for _ in range(3):
        batches, cursor = draw(source(), 4, cursor)
        parts += batches
    assert_same_bits(parts, draw(unbroken, 12)[0])
    assert_same_bits(parts[:2], draw(unbroken, 2)[0])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_single_file_is_split(tmp_path, streaming):
    text = "".join(chr(33 + i % 90) + str(i) for i in range(200))
    (tmp_path / "a.txt").write_text(text)
    data = ft.data.prepare(
        Text(tmp_path / "a.txt", streaming=streaming), BYTES, length=10, batch_size=1, eval_windows=2
    )
    held, trained = ({text.index(row) for row in strings(part)} for part in (data.held_out, draw(data.source, 99)[0]))
    assert max(trained) + 10 < min(held)


def test_pad_may_equal_eos_and_labels_are_unshifted(tmp_path):
    def first_batch(rows):
        (tmp_path / "a.jsonl").write_text(jsonl(rows))
        text = ft.data.Text(tmp_path / "a.jsonl", column="input_ids")
        data = ft.data.prepare(
            text, BYTES, length=8, batch_size=2, pack=False, shuffle=False, eval_windows=0, vocab=70_001
        )
        return {name: leaf.tolist() for name, leaf in data.source(None)[0].items()}

    found = first_batch([{"input_ids": [5, 0]}, {"input_ids": [5, 6, 70_000, 0]}])
    assert found["weights"] == [[1, 0, 0], [1, 1, 1]] and found["targets"][1] == [6, 70_000, 0]
    found = first_batch(
        [{"input_ids": [9, 5, 6, 7], "labels": [-100, -100, -100, 8], "attention_mask": [0, 1, 1, 1]}] * 2
    )
    assert (found["inputs"][0], found["targets"][0], found["weights"][0]) == ([5, 6, 7], [0, 8, 0], [0, 1, 1])
    with pytest.raises(ft.InputError, match=r"a\.jsonl has the token id 70001.*vocabulary of 70001"):
        first_batch([{"input_ids": [5, 70_001]}] * 2)


def test_the_token_share_filter_ignores_padding_and_counts_what_it_skips(tmp_path):
    texts = ["abcdefghij", "k", "aaaaaaaaaa", "aaaaaaaaab", "lmnopqrstu", "vw"]
    (tmp_path / "a.jsonl").write_text(jsonl({"text": text} for text in texts))

    def source(share):
        path = str(tmp_path / "a.jsonl")
        settings = {"pack": False, "shuffle": False, "eval_windows": 0, "max_token_share": share}
        return ft.data.prepare(path, BYTES, length=10, batch_size=2, **settings).source

    batches, cursor = draw(source(0.3), 2)
    assert [row.rstrip("\0") for row in strings(batches)] == [*texts[:2], *texts[4:]] and cursor["batches"] == 3
    with pytest.raises(ft.InputError, match=r"rejects nearly every batch: it kept 0 of 200.*`max_token_share`"):
        source(0.05)(None)


def test_a_stream_is_known_by_more_than_its_start(tmp_path):
    def fingerprint(lines):
        (tmp_path / "text.jsonl").write_text('{"text": "a line of some length, over and over"}\n' * lines)
        text = ft.data.Text(tmp_path / "text.jsonl", streaming=True)
        return ft.data.prepare(text, ft.load("tiny-llama").tokenizer, length=8, batch_size=2).fingerprint

    assert fingerprint(200) == fingerprint(200) != fingerprint(300)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_long_text_is_tokenized_in_parts_to_the_ids_of_the_whole(model, tmp_path, monkeypatch):
    kinds = [
        "小さな言語モデルの重みを減らす方法",
        "def f(x):\n\n\n        return x\n",
        "1234567" * 9,
        "<|endoftext|> é🙂 ",
    ]
    text = "".join(kinds[n * n % 7 % 4] + kinds[n % 4] for n in range(600)) + "a" * 3001
    (tmp_path / "a.txt").write_text(text)
    tokenizer, lengths = ft.io.load_tokenizer(model), []
    expected, encode_each = tokenizer.stock(text, add_special_tokens=False).input_ids, tokenizer.encode_each
    for name in ("_TOKENIZE_AT_ONCE", "_PART"):
        monkeypatch.setattr(f"functrain.data._tokens.{name}", 500)
    monkeypatch.setattr(tokenizer, "encode_each", lambda texts: lengths.extend(map(len, texts)) or encode_each(texts))
    (batch,) = ft.data.windows(str(tmp_path / "a.txt"), tokenizer, length=len(expected))
    assert batch["inputs"][0].tolist() == expected[:-1] and batch["targets"][0, -1] == expected[-1]
    assert max(lengths) < len(text) / 5
