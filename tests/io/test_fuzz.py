"""Readers of shards, connectomes, GGUF, adapters and records give what the file holds, or an InputError.

Set FUZZ_CASES, and FUZZ_SEED, for a longer run.
"""

import json
import os
import random
import re
import struct

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

import functrain as ft
from helpers import FAMILIES, bundle_of

CASES, SEED = int(os.environ.get("FUZZ_CASES", 200)), int(os.environ.get("FUZZ_SEED", 0))
HEADER, BASE = "functrain.connectome", "base_model_name_or_path"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 32, "high_freq_factor": 4}
ODD_VALUES = [
    None, True, 0, -1, 1, 2, 3, 7, 64, 1000, 2**20, 2**31, 10**30, 10**400, 0.5, -1.0, float("nan"), float("inf"), "",
    "8", "llama", "gpt2", "linear", [], [1], {}, {"type": "linear"}, {"type": "linear", "factor": "2"},
    *(LLAMA3 | {"low_freq_factor": low} for low in (0, 1, 4)),
]  # fmt: skip
SETTINGS = [
    "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "rotary_emb_base", "rotary_pct",
    "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "initializer_range", "init_std", "sliding_window",
    "layer_types", "head_dim", "hidden_act",
]  # fmt: skip


def damaged(content, rng, within):
    content = bytearray(content)
    for _ in range(rng.randrange(4)):
        content[rng.randrange(min(within, len(content)))] = rng.randrange(256)
    return bytes(rng.choice([content, content, content[: rng.randrange(len(content))], content + rng.randbytes(2)]))


def read_shard(file, content):
    """Its tokens, after a batch has been drawn."""
    file.write_bytes(content)
    tokens = [token for piece in ft.data.Text(file).documents() for token in piece.content.tolist()]
    ft.data.prepare(str(file), None, length=2, batch_size=1, vocab=2**17).source(None)
    return tokens


def test_fuzzed_shards(tmp_path):
    rng, read = random.Random(SEED), 0
    for _ in range(CASES):
        magic, version, size = rng.choice([(20240520, 1, 2), (20240801, 7, 4), (20240520, 7, 2), (0, 0, 2)])
        total = rng.choice([rng.randrange(12, 1024), 1024 + size * rng.randrange(40)])
        count = rng.choice([(total - 1024) // size] * 3 + [0, -1, 2**31 - 1, -(2**31), rng.randrange(99)])
        body = b"".join(rng.randrange(2**16).to_bytes(size, "little") for _ in range(40))
        content = damaged((struct.pack("<3i1012x", magic, version, count) + body)[:total], rng, rng.choice([12, 9999]))
        try:
            tokens = read_shard(tmp_path / "a.bin", content)
        except ft.InputError as error:
            assert "a.bin" in str(error)
            continue
        headed = {(20240520, 1): "H", (20240801, 7): "I"}.get(struct.unpack("<2i", content[:8]))
        assert struct.pack(f"<{len(tokens)}{headed or 'H'}", *tokens) == content[1024 if headed else 0 :]
        read += 1
    assert CASES / 20 < read < CASES


def test_a_negative_count_that_matches_the_size_of_a_cut_header(tmp_path):
    with pytest.raises(ft.InputError, match="header claims -506 tokens"):
        read_shard(tmp_path / "a.bin", struct.pack("<3i", 20240520, 1, -506))


@pytest.fixture(scope="module")
def connectomes(tmp_path_factory):
    """The header and the tensors of each family's file."""
    found, file = {}, tmp_path_factory.mktemp("connectomes") / "a.safetensors"
    for family in FAMILIES:
        base = bundle_of(family)
        params, masks = ft.sparse.keep_largest(base.params, 0.5)
        ft.io.save_connectome(file, ft.Bundle(base.model, params, base.config, masks=masks))
        with safe_open(file, "pt") as opened:
            found[family] = opened.metadata()[HEADER], ft.tree.map(torch.clone, load_file(file))
    return found


def read_connectome(file, content):
    file.write_bytes(content)
    loaded = ft.load(file)
    loaded.model.apply(loaded.params, torch.zeros(1, 1, dtype=torch.long))
    return loaded


def mutated(header, tensors, rng):
    header, tensors, name = json.loads(header), dict(tensors), rng.choice(sorted(tensors))
    match rng.randrange(8):
        case 0:
            return damaged(save(tensors, {HEADER: json.dumps(header)}), rng, rng.choice([8, 600, 10**6]))
        case 1:
            header = rng.choice([rng.choice(ODD_VALUES), header | {rng.choice(sorted(header)): rng.choice(ODD_VALUES)}])
        case 2:
            x = tensors.pop(name)
            other = rng.choice([x[1:], x[:0], x[0], x[None], x[:, None], x.repeat(2), x.half(), x.bool(), x.cfloat()])
            tensors |= rng.choice([{}, {name: other.clone()}, {name: other.clone()}, {name: x, "extra": x.clone()}])
        case _:
            for _ in range(rng.randint(1, 2)):
                header["config"][rng.choice(rng.choice([sorted(header["config"]), SETTINGS]))] = rng.choice(ODD_VALUES)
    return save(tensors, {HEADER: json.dumps(header)})


def test_fuzzed_connectomes(connectomes, tmp_path):
    rng, read = random.Random(SEED), 0
    for _ in range(CASES):
        header, tensors = connectomes[rng.choice(FAMILIES)]
        try:
            loaded = read_connectome(tmp_path / "a.safetensors", mutated(header, tensors, rng))
        except ft.InputError:
            continue
        stored = load_file(tmp_path / "a.safetensors")
        assert {name.partition("/")[2] for name in stored} == set(loaded.params)
        for name, values in stored.items():
            if name.startswith("values/"):
                assert values.numel() == loaded.params[name.removeprefix("values/")].numel()
        read += 1
    assert CASES / 20 < read < CASES


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("llama", {"num_hidden_layers": 1}, "no place for mask/blocks.1"),
        ("llama", {"num_hidden_layers": 2**20}, "claims 1,048,576 layers"),
        ("llama", {"vocab_size": 10**30}, "vocab_size = 1000"),
        ("llama", {"model_type": []}, "holds no model's config"),
        ("llama", {"rope_scaling": 3}, "rope_scaling = 3; it must be an object"),
        ("llama", {"rope_theta": {}}, "rope_theta = {}"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor = 0.0; it must be above zero"),
        ("llama", {"layer_types": 1}, "layer_types = 1"),
        ("llama", {"rms_norm_eps": "8"}, "rms_norm_eps = '8'"),
        ("llama", {"num_attention_heads": 32, "head_dim": 1}, "RoPE needs an even one"),
        ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "high_freq_factor = 4.0; it must be above"),
        ("mistral", {"sliding_window": {}}, "sliding_window = {}"),
        ("gpt2", {"layer_norm_epsilon": []}, "layer_norm_epsilon = []"),
        ("gpt_neox", {"rotary_pct": 64}, "at most 1"),
        ("connectome_gpt", {"n_layer": 10**400}, "n_layer = 1000"),
    ],
)
def test_configs_that_the_fuzzing_found(family, change, cause, connectomes, tmp_path):
    header, tensors = connectomes[family]
    header = json.loads(header)
    header["config"] |= change
    with pytest.raises(ft.InputError, match=r"a\.safetensors.*" + re.escape(cause)):
        read_connectome(tmp_path / "a.safetensors", save(tensors, {HEADER: json.dumps(header)}))


@pytest.mark.parametrize(
    ("header", "name", "change"),
    [
        ("7", None, None),
        ('{"format": 1, "config": 7}', None, None),
        (None, "mask/embed.weight", lambda x: x.half()),
        (None, "mask/embed.weight", lambda x: x[0]),
        (None, "values/final_norm.weight", lambda x: x.repeat(2)),
    ],
)
def test_headers_and_tensors_that_the_fuzzing_found(header, name, change, connectomes, tmp_path):
    written, tensors = connectomes["llama"]
    tensors = tensors | ({name: change(tensors[name]).clone()} if name else {})
    with pytest.raises(ft.InputError, match=r"a\.safetensors (is cut short or damaged|was not written by functrain)"):
        read_connectome(tmp_path / "a.safetensors", save(tensors, {HEADER: header or written}))


def fuzzed(rng, read):
    """`read` gets a function that damages a file's start, and gives its result or an InputError."""
    passed = 0
    for _ in range(CASES):
        try:
            read(lambda content, within: damaged(content, rng, within))
            passed += 1
        except ft.InputError:
            pass
    assert CASES / 20 < passed < CASES


def test_fuzzed_gguf_files(tmp_path):
    rng, file, wholes = random.Random(SEED), tmp_path / "a.gguf", []
    for size in ("tiny-llama", "tiny-gpt2", "tiny-mixtral"):
        ft.save(whole := tmp_path / size / "a.gguf", ft.load(size))
        wholes.append((whole.read_bytes(), gguf.GGUFReader(whole).data_offset))

    def read(damage):
        content, header = rng.choice(wholes)
        file.write_bytes(damage(content, rng.choice([24, 1000, header])))
        loaded = ft.load(file)
        loaded.model.apply(loaded.params, torch.zeros(1, 1, dtype=torch.long))

    fuzzed(rng, read)


def test_fuzzed_records(tmp_path):
    rng, call = random.Random(SEED), {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "tool_calls": [call]}]
    shapes = [
        {"messages": turns, "tools": [call]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}], "system": "Be brief."},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Yes"]]},
    ]

    def changed(value):
        """One value, at any depth, becomes another."""
        if not isinstance(value, dict | list) or rng.random() < 0.2:
            return rng.choice(ODD_VALUES)
        place, copy = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
        copy[place] = changed(value[place])
        return copy

    def read(damage):
        content = json.dumps(changed(rng.choice(shapes))).encode()
        (tmp_path / "a.jsonl").write_bytes(rng.choice([content, content, damage(content, 999)]))
        for record in ft.data.read_records(str(tmp_path / "a.jsonl")):
            assert all(isinstance(turn["role"], str) and isinstance(turn["content"], str) for turn in record.messages)

    fuzzed(rng, read)


def test_fuzzed_adapters(tmp_path):
    ft.save(tmp_path / "base", bundle_of("llama"))
    ft.io.save_adapter(
        folder := tmp_path / "a", ft.overlays.lora(ft.load(tmp_path / "base"), 2), str(tmp_path / "base")
    )
    rng, files = random.Random(SEED), {file: file.read_bytes() for file in folder.glob("adapter_*")}
    config = json.loads(files[folder / "adapter_config.json"])
    settings = sorted({*config, "target_parameters", "modules_to_save", "use_rslora", "init_lora_weights"} - {BASE})

    def read(damage):
        for file, content in files.items():
            changed = json.dumps(config | {rng.choice(settings): rng.choice(ODD_VALUES)}).encode()
            file.write_bytes(changed if file.suffix == ".json" else rng.choice([content, damage(content, 3000)]))
        assert ft.load(folder).params.keys() >= {"embed.weight", "blocks.0.q.weight"}

    fuzzed(rng, read)
