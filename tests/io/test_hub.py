"""Models on the Hub, through the real client, against a local stand-in."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard

import functrain as ft
from helpers import assert_close, assert_same_bits, read_json

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path, server = self.path.partition("?")[0], self.server
        found = re.match(r"(?:/api/models)?(?:/me)?/(\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        name, kind, revision, file = found.groups() if found else [None] * 4
        commit = server.branches.get(revision or "main", revision)
        files, status, headers, body = server.commits.get(commit, {}), 200, {"X-Repo-Commit": commit}, b""
        if name not in ("open", "gated"):
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not files:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif kind == "resolve" and name == "gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif kind == "resolve" and file not in files:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif kind == "resolve":
            body, headers["ETag"] = files[file], hashlib.sha1(files[file]).hexdigest()
        elif kind == "tree":
            listed = [
                {"type": "file", "path": k, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for k, x in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            body = json.dumps(
                {"id": f"me/{name}", "sha": commit, "siblings": [{"rfilename": k} for k in files]}
            ).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.branches, server.commits, url = {"main": FIRST, "old": FIRST}, {}, f"http://127.0.0.1:{server.server_port}"
    for key, commit in enumerate((FIRST, SECOND)):
        ft.save(tmp_path / commit, ft.load("tiny-llama", key=key))
        server.commits[commit] = {"README.md": b"A card"} | {
            x.name: x.read_bytes() for x in (tmp_path / commit).iterdir()
        }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()


@pytest.mark.parametrize("model", ["me/open", "open"])
def test_a_run_records_its_commit_and_resumes_from_it(model, hub, cli, corpus, tmp_path):
    words = (f"pretrain --model {model} --steps 4 --length 16 --data", corpus, "--out")
    cli(*words, "whole")
    cli(*words, "stopped --stop-at 2")
    hub.branches["main"] = SECOND
    cli(*words, "stopped")
    assert read_json("stopped/config.json")["options"]["commit"] == FIRST
    assert_same_bits(ft.load("stopped").params, ft.load("whole").params)
    assert_same_bits(ft.load("me/open").params, ft.load(tmp_path / SECOND).params)
    assert_same_bits(ft.load("me/open", revision="old").params, ft.load(tmp_path / FIRST).params)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model me/gated", "Cannot access gated repo"),
        ("--model me/none", "Repository Not Found"),
        ("--model me/open --revision lost", r"Revision Not Found for url: \S+/lost"),
        ("--model tiny-llama --revision main", "--revision is for what is on the Hub"),
        ("--model tiny-llama --data-revision main", "is no Hub data set"),
    ],
)
def test_the_hubs_errors_are_told_apart(flags, message, hub, refused):
    assert re.search(message, refused("eval", flags))


def test_a_chat_template_comes_from_a_hub_model_or_from_any_tokenizer(hub, tmp_path):
    base, chatty = ft.load("tiny-llama"), ft.load("tiny-llama").with_chat_template("chatml")
    ft.save(tmp_path / "chatty", chatty)
    ft.save(tmp_path / "chatty.gguf", chatty)
    hub.commits[FIRST] = {file.name: file.read_bytes() for file in (tmp_path / "chatty").iterdir()}
    for template in ("me/open", "chatty", ft.io.load_tokenizer("chatty.gguf")):
        assert base.with_chat_template(template).tokenizer.stock.chat_template == chatty.tokenizer.stock.chat_template
    with pytest.raises(ft.InputError, match="no chat template 'me/none' on disk, and the Hub does not give it"):
        base.with_chat_template("me/none")


def test_offline_a_model_loads_from_what_transformers_has_cached(hub, tmp_path, monkeypatch):
    expected = ft.load("me/open").params
    next((tmp_path / "cache").rglob("README.md")).unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_bits(ft.load("me/open").params, expected)


def test_compare_measures_the_revision_that_it_was_given(hub, cli, corpus, tmp_path):
    ft.save(tmp_path / "half", ft.load("tiny-llama"), dtype="bfloat16")
    hub.commits[SECOND], hub.branches["main"] = {x.name: x.read_bytes() for x in (tmp_path / "half").iterdir()}, SECOND
    rows = json.loads(cli("compare me/open me/open --revision old --length 16 --windows 1 --data", corpus).out)
    assert [row["bytes"] for row in rows] == [len(hub.commits[x]["model.safetensors"]) for x in (FIRST, SECOND)]


def test_an_adapter_keeps_the_revision_of_its_base(hub, cli, tmp_path):
    Path("records.json").write_text(json.dumps([{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(9)]))
    hub.branches["main"] = SECOND
    cli("finetune --model me/open --revision old --lora-rank 2 --steps 2 --data records.json --out run")
    assert_close(ft.load("run/adapter").params, ft.load("run").params, 1e-5)


def test_a_download_goes_to_the_cache_that_was_named(hub, tmp_path):
    Path("records.json").write_text(json.dumps([{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(9)]))
    words = "finetune --model me/open --cache-dir named --steps 1 --data records.json --out run"
    place = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "usual")}
    subprocess.run([sys.executable, "-m", "functrain_recipes", *words.split()], env=os.environ | place, check=True)
    assert [x.parts[0] for x in Path().glob("*/**/snapshots/*/model.safetensors")] == ["named"]


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_files_that_we_read_are_fetched(sharded, hub, cli, tmp_path):
    ft.save(tmp_path / "source", ft.load("tiny-llama"), shard_bytes=50_000 if sharded else 10**9)
    needed = {x.name: x.read_bytes() for x in (tmp_path / "source").iterdir()} | {"LICENSE": b"Terms"}
    others = ["m.nemo", "m.llamafile", "data.tar.gz", "model.safetensors.tar.gz", "model.fp16.safetensors", "run.py"]
    hub.commits[FIRST] = needed | dict.fromkeys([*others, "tokenizer_corpus.txt", "old/config.json"], b"large")

    def fetched():
        snapshot = tmp_path / "cache/models--me--open/snapshots" / FIRST
        return {x.relative_to(snapshot).as_posix() for x in snapshot.rglob("*") if x.is_file()}

    cli("quantize --model me/open --dry-run")
    assert fetched() == {name for name in needed if "safetensors" not in name}
    assert_same_bits(ft.load("me/open").params, ft.load("source").params)
    assert fetched() == needed.keys()


def test_a_repository_with_nothing_that_we_read_is_refused(hub, refused):
    hub.commits[FIRST] = {"model.nemo": b"large"}
    assert "holds no model" in refused("eval --model me/open")


def test_a_gguf_keeps_its_base_model_licence_and_sampling_through_two_runs(hub, cli, tmp_path):
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    hub.commits[FIRST] |= {
        "README.md": b"---\nlicense: apache-2.0\nlibrary_name: transformers\ntags: [safetensors, chat]\n---\n# Open\n",
        "LICENSE": b"Terms",
        "generation_config.json": json.dumps(sampling).encode(),
    }
    Path("records.json").write_text(json.dumps([{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(9)]))
    cli("quantize --model me/open --length 16 --calib-size 2 --eval-windows 2 --out small")
    cli("finetune --model small --steps 2 --data records.json --out tuned")
    predicted = ft.methods.choose_types(ft.load("me/open", weights="shapes")).bytes
    assert Path("small/model.gguf").stat().st_size == predicted

    card = ModelCard.load("tuned/README.md")
    expected = {"license": "apache-2.0", "library_name": "gguf", "tags": ["chat", "gguf"], "base_model": "me/open"}
    assert card.data.to_dict() == expected
    assert re.findall(r"(?m)^## (.*)", card.text) == ["functrain quantize", "functrain finetune"]
    assert Path("tuned/LICENSE").read_bytes() == b"Terms"
    fields = {name: field.contents() for name, field in gguf.GGUFReader("tuned/model.gguf").fields.items()}
    assert (fields["general.name"], fields["general.license"]) == ("open-functrain", "apache-2.0")
    assert fields["general.base_model.0.repo_url"] == "https://huggingface.co/me/open"
    stored = [fields[f"general.sampling.{name}"] for name in ("temp", "top_k", "top_p", "penalty_repeat")]
    assert stored == pytest.approx([0.6, 20, 0.95, 1.1])
    assert "PARAMETER temperature 0.6\nPARAMETER top_k 20\n" in Path("tuned/Modelfile").read_text()

    Path("tuned/model.gguf").rename("alone.gguf")  # The file holds all of that but the runs.
    cli("export alone.gguf --out folder")
    assert ModelCard.load("folder/README.md").data.to_dict() == {"license": "apache-2.0", "base_model": "me/open"}
    assert Path("folder/LICENSE").read_bytes() == b"Terms"
    assert sampling.items() <= read_json("folder/generation_config.json").items()
