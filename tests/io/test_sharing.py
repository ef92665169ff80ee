"""Nothing private leaves with a model, and its card says only what is true."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import functrain as ft
from cards import FIRST_FORMAT_CARD, TRAINERS_CARD
from functrain_recipes.cli import COMMANDS
from helpers import CONFIGS, bundle_of, read_json

PRIVATE_FILES = [
    "customers.jsonl", "train.sh", ".env", "LICENSE_KEY.txt", "NOTICE to clients.md", "tokenizer_corpus.txt",
    "vocab.clients.csv", "churn.model", "chat_template.jinja.bak", "additional_chat_templates/notes.txt",
]  # fmt: skip
PATHS = {
    "_name_or_path": "/home/me/canary/model",
    "teacher": "../canary/teacher",
    "output_dir": "canary",
    "training": {"sources": ["C:\\canary\\d.jsonl"], "runs": [{"log_file": "canary"}]},
}
TEXT = "--data {text} --length 16 --eval-windows 2"
RECORDS = "--data {records} --where client=canary* --columns prompt=canary_in completion=canary_out --length 32"
WRITING = {
    "prune-train": f"--model {{like_a_hub_id}} {TEXT} --steps 4 --batch-size 2",
    "diagnose": f"--model {{model}} {TEXT} --steps 1 --optimizer {{code}}:canary --probes {{code}}:canary_probe",
    "pretrain": f"--model {{model}} {TEXT} --steps 2 --batch-size 2 --tokenizer {{model}} --teacher {{model}}",
    "connectome": f"--model {{config}} {TEXT} --steps 2 --batch-size 2 --num-generations 2",
    "shrink": f"--model {{model}} {TEXT} -s 20 -k 1 --mode prune --calib-size 2",
    "compress": f"--model {{model}} {TEXT} --calib-size 2 --sparse-fmt wanda --quant-cfg INT4_AWQ_CFG",
    "quantize": f"--model {{like_a_hub_id}} {TEXT} --calib-size 2 --eval-data {{held_out}}",
    "finetune": f"--model {{model}} {RECORDS} --steps 2 --lora-rank 2 --no-keep-best --chat-template {{template}}",
    "export": "{model}",
}
NOT_FROM_USERS_FILES = {"demo", "eval", "compare", "generate", "tokenize", "report"}


def add_to(file, settings):
    file.write_text(json.dumps((read_json(file) if file.exists() else {}) | settings))


def plant(folder, card):
    """Put private files beside a model, and local paths into its own."""
    for name in PRIVATE_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("canary")
    (folder / "README.md").write_text(card)
    (folder / "LICENSE").write_text("Terms")
    add_to(folder / "generation_config.json", PATHS | {"stop_strings": ["</answer>"]})
    add_to(folder / "tokenizer_config.json", {"name_or_path": "/canary/model", "vocab_file": "/canary/vocab.json"})


def leaks(*places):
    files = [file for place in places for file in (place, *place.rglob("*")) if file.is_file()]
    assert files
    return [str(file) for file in files if b"canary" in file.read_bytes().lower() or file.name in PRIVATE_FILES]


@pytest.fixture
def paths(tmp_path, corpus, monkeypatch):
    home = tmp_path / "Canary, Inc"
    names = {"model": "canary-model", "config": "canary.json", "text": "canary.txt", "held_out": "canary-eval.txt"}
    names |= {"records": "canary.jsonl", "template": "canary.jinja"}
    paths = {role: home / name for role, name in names.items()}
    paths["code"] = tmp_path / "canary.py"  # A comma would split the list of probes.
    ft.save(paths["model"], bundle_of(CONFIGS["llama"] | {"intermediate_size": 64}))
    plant(paths["model"], TRAINERS_CARD)
    add_to(paths["model"] / "config.json", PATHS)
    add_to(paths["config"], ft.models.SIZES["tiny-connectome"] | PATHS)
    shutil.copy(corpus, paths["text"])
    paths["held_out"].write_text(corpus.read_text().upper())
    records = ({"client": "canary-1", "canary_in": f"{n}+1=", "canary_out": str(n + 1)} for n in range(12))
    paths["records"].write_text("\n".join(map(json.dumps, records)))
    paths["code"].write_text(
        "import functrain as ft\ncanary = lambda lr, **_: ft.optim.sgd(lr)\n"
        "canary_probe = ft.probes.probe(lambda _: {})"
    )
    paths["template"].write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<0x00>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    monkeypatch.chdir(tmp_path)
    Path("canary").mkdir()
    Path("canary/base").symlink_to(paths["model"])
    return paths | {"like_a_hub_id": "canary/base"}


def test_every_command_is_tried_or_writes_no_model_from_a_users_files():
    assert WRITING.keys() | NOT_FROM_USERS_FILES == COMMANDS.keys()


@pytest.mark.parametrize("command", WRITING)
def test_no_canary_leaves_with_a_model(command, paths, cli, tmp_path):
    out = tmp_path / "canary/canary-run"
    words = [Path(word.format(**paths)) if "{" in word else word for word in WRITING[command].split()]
    cli(command, *words, "--out", out)
    shared = ["model", "adapter", "best", "stages", "model.gguf", "Modelfile", "README.md", "*.safetensors", "LICENSE*"]
    assert leaks(*([out] if command == "export" else [place for name in shared for place in out.glob(name)])) == []
    assert (out / "adapter").is_dir() == (command == "finetune")

    cli("export canary/canary-run --allow-dequantized --out canary/files/model.gguf")
    cli("export canary/canary-run --out canary/canary-folder")
    assert leaks(tmp_path / "canary/files", tmp_path / "canary/canary-folder") == []
    assert (tmp_path / "canary/canary-folder/LICENSE").exists() == (command != "connectome")


def test_what_an_earlier_release_copied_goes_no_further(tmp_path):
    base = ft.load("tiny-llama")
    ft.save(tmp_path / "old", base)
    plant(tmp_path / "old", FIRST_FORMAT_CARD)
    copied = dict.fromkeys(PRIVATE_FILES, b"canary") | {"README.md": FIRST_FORMAT_CARD.encode()}
    state = ft.make_step(ft.losses.next_token(base.model), ft.optim.chain()).init(base.params)
    ft.io.save_checkpoint(tmp_path / "step", state, bundle=replace(base, files=copied, config=base.config | PATHS))

    for name, bundle in {"a": ft.load(tmp_path / "old"), "b": ft.load_checkpoint(tmp_path / "step").bundle}.items():
        ft.save(tmp_path / name, bundle)
        assert leaks(tmp_path / name) == []
        card = (tmp_path / name / "README.md").read_text()
        assert all(kept in card for kept in ("license: mit", "steps: 8", '"cosine"', "lr: 0.0002", "# The original"))
    assert read_json(tmp_path / "a/generation_config.json")["stop_strings"] == ["</answer>"]


def test_notes_in_a_readme_are_no_card(tmp_path):
    ft.save(tmp_path / "source", ft.load("tiny-llama"))
    (tmp_path / "source/README.md").write_text("Tuned for canary. The token is in train.sh.")
    ft.save(tmp_path / "model", ft.load(tmp_path / "source"))
    assert leaks(tmp_path / "model") == []


@pytest.mark.parametrize("in_place", [False, True])
def test_the_originals_scores_go_and_its_terms_stay(in_place, tmp_path):
    ft.save(source := tmp_path / "source", ft.load("tiny-llama"))
    scores = "model-index:\n- name: a\n  results:\n  - task: {type: text-generation}\n"
    terms = "license: other\nlanguage: [no]\nextra_gated_prompt: Be kind\n"
    (source / "README.md").write_text(f"---\n{scores}{terms}---\n# Theirs\n", newline="\r\n")
    base = ft.load(source)
    half = replace(base, params=ft.axes.take(base.axes, base.params, {"mlp.0": torch.arange(24)}))
    ft.save(out := source if in_place else tmp_path / "half", half, overwrite=in_place)
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "other", "language": ["no"], "extra_gated_prompt": "Be kind"}
    assert "its figures are that model's" in card.text and "# Theirs" in card.text


def test_a_wrapped_model_keeps_its_generation_settings_and_no_path(tmp_path):
    config = {"model_type": "bloom", "vocab_size": 256, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(tmp_path / "source")
    add_to(tmp_path / "source/config.json", PATHS)
    add_to(tmp_path / "source/generation_config.json", {"do_sample": True, "top_k": 7})
    ft.save(tmp_path / "model", ft.load(tmp_path / "source", wrap=True))
    assert read_json(tmp_path / "model/generation_config.json")["top_k"] == 7
    assert leaks(tmp_path / "model") == []


@pytest.mark.parametrize(
    "line",
    [
        "data:/home/canary/x",
        "| data |/home/canary/x|",
        "**/home/canary/x**",
        "<code>/home/canary/x</code>",
        "C:/Users/canary/d",
        "/My Drive/canary/d",
        "./canary/d.jsonl",
        "$HOME/canary/d",
    ],
)
def test_a_path_in_any_markup_is_left_out_of_the_card(line, tmp_path):
    kept = "Code and/or <b>text</b><br/> at https://example.org/a/b/c, 3/4 of it."
    card = f"---\nlicense: mit\n---\n{kept}\n{line}\n".encode()
    base = ft.load("tiny-llama")
    ft.save(tmp_path, replace(base, files={"README.md": card}, config={**base.config, "by": {"/home/canary/x": 1}}))
    assert kept in (tmp_path / "README.md").read_text()
    assert not [file.name for file in tmp_path.iterdir() if b"canary" in file.read_bytes()]
