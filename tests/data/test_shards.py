"""Token shards, read and written."""

import json
import tracemalloc

import numpy as np
import pytest

import functrain as ft

BYTES = ft.io.load_tokenizer("bytes")


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() * bool(magic) + np.asarray(ids, dtype).tobytes()


def rows(path, count, cursor=None, **settings):
    data, found = ft.data.prepare(str(path), None, **{"length": 10, "batch_size": 1} | settings), []
    for _ in range(count):
        batch, cursor = data.source(cursor)
        found.append([*batch["inputs"][0].tolist(), int(batch["targets"][0, -1])])
    return found, cursor, data


@pytest.fixture
def three_kinds(tmp_path):
    (tmp_path / "a.bin").write_bytes(shard(range(105)))
    (tmp_path / "b.bin").write_bytes(shard(range(70_000, 70_101), 20240801, 7, "<u4"))
    (tmp_path / "c.BIN").write_bytes(shard(range(1000, 1111), magic=0))
    (tmp_path / "meta.pkl").write_bytes(b"not tokens")
    return tmp_path


def test_shards_are_read_in_sorted_order_and_wrap_around(three_kinds):
    starts = [first + 10 * row for first in (0, 70_000, 1000) for row in range(10)][:-1]
    found, _, data = rows(three_kinds, 30, shuffle=False)
    assert found == [list(range(start, start + 11)) for start in [*starts, 0]]
    assert [batch["inputs"][0, 0] for batch in data.held_out] == [1096]  # the last twentieth of 317 tokens

    shuffled = rows(three_kinds, 58, seed=3)[0]
    assert sorted(shuffled[:29]) == sorted(shuffled[29:]) == sorted(found[:29]) and shuffled[:29] != shuffled[29:]
    assert rows(three_kinds, 20, rows(three_kinds, 25, seed=3)[1], seed=3)[0] == shuffled[25:45]


def test_a_shard_named_for_validation_is_never_trained_on(tmp_path):
    (tmp_path / "train.bin").write_bytes(shard(range(1, 52), magic=0))
    (tmp_path / "val.bin").write_bytes(shard(range(100, 121), magic=0))
    found, _, data = rows(tmp_path, 10)
    assert np.max(found) == 51 and [batch["inputs"][0, 0] for batch in data.held_out] == [100, 110]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (shard([]), "is empty"),
        (shard(range(5)), "too few for one window"),
        (shard(range(200))[:-50], "is cut short"),
        (shard(range(200))[:500], "is cut short"),
        (shard(range(200), magic=0)[:-1], "is cut short"),
        (shard(range(200), magic=20240726), "magic number 20240726"),
        (shard(range(200), version=2), "version 2"),
        (b"PK\x03\x04" + bytes(range(256)) * 9, "PyTorch file"),
        (b"Plain text, and more of it.\n" * 99, "holds text"),
        (shard([7, 9] * 300, magic=0, dtype="<u4"), "32-bit ids"),
        (shard([1] * 99 + [256]), "token id 256, outside the model's vocabulary of 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shard_is_named(content, cause, refused, tmp_path):
    (tmp_path / "good.bin").write_bytes(shard(list(range(200)) * 9))
    (tmp_path / "odd.bin").write_bytes(content)
    message = refused("pretrain --model tiny-connectome --data", tmp_path / "*.bin", "--out", tmp_path / "run")
    assert "odd.bin" in message and cause in message and not (tmp_path / "run").exists()


def test_an_empty_glob_is_named(refused, tmp_path):
    assert "*.bin" in refused("pretrain --data", tmp_path / "*.bin", "--out", tmp_path / "run")


def test_the_heap_does_not_follow_the_size_of_the_shards(tmp_path):
    def peak(tokens):
        with (tmp_path / "a.bin").open("wb") as file:
            file.write(np.array([20240520, 1, tokens] + [0] * 253, "<i4").tobytes())
            file.truncate(1024 + 2 * tokens)
        tracemalloc.start()
        rows(tmp_path / "a.bin", 20)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(10**8) < peak(10**5) + 50_000


def read_back(folder):
    headers = [np.fromfile(file, "<i4", 256) for file in sorted(folder.iterdir())]
    dtype = {(20240520, 1): "<u2", (20240801, 7): "<u4"}[tuple(headers[0][:2])]
    parts = [np.fromfile(file, dtype, offset=1024).tolist() for file in sorted(folder.iterdir())]
    assert [header[2] for header in headers] == list(map(len, parts))
    return parts


@pytest.mark.parametrize("size", [1, 100, 1000, 10**6])
def test_tokenize_keeps_every_token_in_order_with_any_number_of_workers(size, cli, refused, tmp_path, monkeypatch):
    monkeypatch.setattr("functrain.data._tokens._TOKENIZE_AT_ONCE", 100)
    monkeypatch.setattr("functrain.data._write_shards._SHORTEST_TAIL", 150)
    texts = [f"é{i} " * (i % 40 + 1) for i in range(9 if size == 1 else 70)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for workers in (1, 3):
        flags = (f"tokenize --shard-tokens {size} --workers {workers} --data", tmp_path / "a.jsonl", "--out")
        cli(*flags, tmp_path / str(workers))
        parts = read_back(tmp_path / str(workers))
        assert bytes(sum(parts, [])) == "".join(text + "\0" for text in texts).encode()  # noqa: RUF017
        assert all(len(part) == size for part in parts[:-1]) and min(size, 150) <= len(parts[-1]) < size + min(
            size, 150
        )
    assert "not an empty folder" in refused(*flags, tmp_path / "1", "--shard-tokens", 77)


def test_a_large_id_round_trips_and_a_failure_leaves_nothing(tmp_path):
    class Large:
        eos, size, encode = 1, 70_001, BYTES.encode

    (tmp_path / "a.jsonl").write_text('{"input_ids": [5, 70000]}\n')
    ft.data.write_shards(str(tmp_path / "a.jsonl"), Large(), tmp_path / "wide")
    assert read_back(tmp_path / "wide") == [[5, 70_000, 1]]
    with pytest.raises(ft.InputError, match="token id 70000"):
        ft.data.write_shards(str(tmp_path / "a.jsonl"), BYTES, tmp_path / "narrow")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "wide"]


@pytest.mark.hub
def test_a_real_tokenizer_writes_transformers_ids_and_sizes_a_fresh_model(cli, corpus, tmp_path):
    from transformers import AutoTokenizer

    name = "openai-community/gpt2"
    cli("tokenize --tokenizer", name, "--data", corpus, "--out", tmp_path / "shards")
    assert read_back(tmp_path / "shards") == [
        [*AutoTokenizer.from_pretrained(name)(corpus.read_text()).input_ids, 50256]
    ]
    assert ft.load("tiny-connectome", tokenizer=name).model.vocab == 50257
