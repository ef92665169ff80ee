"""What passes a limit is refused in little memory, and what real use needs is let through."""

import gzip
import json
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import functrain as ft
from functrain import limits

LLAMA_405B = {
    "model_type": "llama", "hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126,
    "num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip

DEEP_LLAMA = {
    "general.architecture": struct.pack("<IQ", 8, 5) + b"llama",
    "llama.block_count": struct.pack("<II", 4, 4 * 10**9),
}

UNDER_A_CAP = """
import json, re, resource, sys
from pathlib import Path
import functrain as ft

readers = {
    "text": lambda file: sum(len(document.content) for document in ft.data.Text(file).documents()),
    "records": lambda file: len(ft.data.read_records(file)),
    "model": lambda file: len(ft.load(file).params),
}
ft.data, ft.load("tiny-llama")
imported = int(re.search(r"VmData:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (imported + 250 * 2**20,) * 2)
for reader, file in json.loads(sys.argv[1]):
    try:
        print(readers[reader](file))
    except ft.InputError as error:
        print(error)
"""


def bomb(start, repeated, megabytes=2000, end=""):
    """gzip's members join, so one compressed megabyte serves for all."""
    member = gzip.compress((repeated * (2**20 // len(repeated))).encode())
    return gzip.compress(start.encode()) + member * megabytes + gzip.compress(end.encode())


def gguf_file(tensors=0, **fields):
    """A header of these raw fields, before 20 MB of zeros."""
    named = (struct.pack("<Q", len(name)) + name.encode() + value for name, value in fields.items())
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, len(fields)) + b"".join(named) + bytes(20 * 2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere RLIMIT_DATA does not cover mapped memory")
def test_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    long, deep, tiny = "longer than 33,554,432 characters", "more than 100 deep", ft.models.SIZES["tiny-llama"]
    row = json.dumps({"text": "a" * 1011}) + ","
    cases = [
        ("text", "line.jsonl.gz", bomb('{"text": "', "a"), long),
        ("text", "element.json.gz", bomb('[{"text": "', "a"), long),
        ("text", "line.csv.gz", bomb("text\n", "a"), long),
        ("text", "header.csv.gz", bomb("", "a"), long),
        ("text", "quote.csv.gz", bomb('text\n"', "a" * 1023 + "\n"), "a double quote may be left open"),
        ("text", "deep.jsonl.gz", bomb('{"text": ', "["), deep),
        ("records", "record.jsonl.gz", bomb('{"instruction": "', "a"), long),
        ("records", "record.csv.gz", bomb("instruction,output\n", "a"), long),
        ("records", "deep.json.gz", bomb("[", '{"a":'), deep),
        ("model", "layers.json", tiny | {"num_hidden_layers": 10**8}, "layers, and the limit is 1,024"),
        ("model", "vocab.json", tiny | {"vocab_size": 10**12}, "at most 134,217,728"),
        ("model", "product.json", tiny | {"hidden_size": 2**22}, "parameters, and the limit"),
        ("model", "claims.safetensors", LLAMA_405B, "which the file's tensors do not fill"),
        ("text", "claims.bin", b"".join(n.to_bytes(4, "little") for n in (20240801, 7, 2**31 - 1)), "cut short"),
        ("model", "list.gguf", gguf_file(a=struct.pack("<IIQ", 9, 0, 2**40)), "list of 1,099,511,627,776 items"),
        ("model", "lists.gguf", gguf_file(a=struct.pack("<IIQ", 9, 9, 2**19)), "a list of lists"),
        ("model", "string.gguf", gguf_file(a=struct.pack("<IQ", 8, 2**40)), "header calls for 1,099,511,"),
        ("model", "tensors.gguf", gguf_file(2**40), "list of 1,099,511,627,776 items"),
        ("model", "layers.gguf", gguf_file(**DEEP_LLAMA), "claims 4,000,000,000 layers"),
        # Below the limits, files that are larger than the cap go through it.
        ("text", "line.txt.gz", bomb("", "a", 300), str(300 * 2**20)),
        ("text", "words.txt.gz", bomb("", "a" * 15 + " ", 300), str(300 * 2**20)),
        ("text", "array.json.gz", bomb("[", row.replace("a" * 1011, "a" * 65523), 300, "{}]"), str(4800 * 65523)),
    ]
    for _, name, content, _ in cases:
        if name.endswith(".safetensors"):
            header = json.dumps({"format": 1, "config": content})
            save_file(
                {"negative/embed.weight": torch.zeros(8).byte()}, tmp_path / name, {"functrain.connectome": header}
            )
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    jobs = json.dumps([(reader, str(tmp_path / name)) for reader, name, _, _ in cases])
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, jobs], capture_output=True, text=True, timeout=300)
    assert not done.returncode, done.stderr
    for (_, name, _, expected), line in zip(cases, done.stdout.splitlines(), strict=True):
        assert expected in line, name


def test_the_largest_real_configs_pass():
    assert ft.models.decoder(LLAMA_405B).config.layers == 126
    assert ft.models.decoder(LLAMA_405B | {"max_position_embeddings": 10_485_760}).positions == 10_485_760


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{{"text": "{}"}}'), ("a.json", '[{{"text": "{}"}}]'), ("a.csv", "id,text\n1,{}\n")]
)
def test_a_record_may_reach_the_limit_and_no_further(name, form, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD", 100)
    monkeypatch.setattr("functrain.data._json._BLOCK", 8)
    text = "a" * (98 if name == "a.csv" else 88)
    (tmp_path / name).write_text(form.format(text))
    assert [document.content for document in ft.data.Text(tmp_path / name).documents()] == [text]
    (tmp_path / name).write_text(form.format(text + "a"))
    with pytest.raises(ft.InputError, match=rf"{name}, (line|index) \d is longer than 100 characters"):
        list(ft.data.Text(tmp_path / name).documents())


def test_json_may_nest_to_the_limit_and_no_further(tmp_path):
    def nested(depth):
        return '{"text": "[[[{", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    def row(content):
        (tmp_path / "a.jsonl").write_text(content)
        return {"text": next(ft.data.Text(tmp_path / "a.jsonl").documents()).content}

    for read in (row, lambda content: limits.parse_json("a.json", content.encode())):
        assert read(nested(100))["text"] == "[[[{"
        for depth in (101, 100_000):
            with pytest.raises(ft.InputError, match=r"a\.json.* more than 100 deep"):
                read(nested(depth))


def test_a_whole_json_file_is_refused_by_name():
    with pytest.raises(ft.InputError, match=r"a\.json is larger than 67,108,864 bytes"):
        limits.parse_json("a.json", b"1".ljust(limits.JSON_BYTES + 1))
    for content in (b"{", b"\xff", b"9" * 10_000):
        with pytest.raises(ft.InputError, match=r"Cannot read a\.json"):
            limits.parse_json("a.json", content)


def test_a_shard_is_never_larger_than_its_header_can_count(corpus, tmp_path):
    with pytest.raises(ft.InputError, match="from 1 to 1,073,741,824"):
        ft.data.write_shards(corpus, ft.io.load_tokenizer("bytes"), tmp_path / "shards", shard_tokens=2**31)
