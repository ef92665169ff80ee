"""`--push-to-hub`, through the real client, against a local stand-in for the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import functrain as ft
from cards import FIRST_FORMAT_CARD
from helpers import read_json


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = 200, {}
        if dropped := next((part for part in server.dropping if part in self.path), None):
            server.dropping.remove(dropped)
            return
        if self.headers.get("Authorization") != "Bearer good":
            status = 401
        elif "whoami" in self.path:
            reply = {"auth": {"accessToken": server.token}}
        elif self.path == "/api/repos/create":
            server.created.append(json.loads(body))
            reply = {"url": f"{server.url}/me/{server.created[-1]['name']}"}
        elif "/tree/" in self.path:
            reply = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in server.files]
        elif "/preupload/" in self.path:
            reply = {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            status = 403 if server.refusing else 200
            items = list(map(json.loads, body.splitlines()))
            server.deleted = {item["value"]["path"] for item in items if item["key"] == "deletedFile"}
            files = (item["value"] for item in items if item["key"] == "file")
            server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{server.url}/me/a/commit/{'0' * 40}", "commitOid": "0" * 40}
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.url, server.created, server.files, server.refusing = f"http://127.0.0.1:{server.server_port}", [], {}, False
    server.dropping, server.token = [], {"role": "write"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setenv("HF_TOKEN", "good")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()


def test_a_run_pushes_its_model_and_a_failed_push_loses_nothing(hub, cli, refused, corpus, tmp_path):
    command = ("pretrain --model tiny-connectome --steps 1 --batch-size 2 --run_name a --push_to_hf --data", corpus)
    hub.refusing = True
    assert "The model is safe in out/a/model" in refused(*command)
    hub.refusing, hub.files = False, {}
    assert f"Pushed: {hub.url}/me/a" in cli(*command).out
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "out/a/model").iterdir()}
    assert hub.created[-1]["name"] == "a" and "private" in json.dumps(hub.created[-1])
    assert '"push_to_hub": null' in cli("pretrain --config out/a --out variant --dry-run").out
    cli("export out/a --out again --push-to-hub me/b")
    assert hub.created[-1]["name"] == "b"


def test_a_gguf_run_pushes_its_file_and_card_and_an_export_only_its_file(hub, cli):
    cli("quantize --model tiny-llama --length 16 --calib-size 2 --eval-windows 2 --out a --push-to-hub me/a")
    assert hub.files.keys() == {"model.gguf", "Modelfile", "README.md"}
    cli("export a --out 'b[1].gguf' --push-to-hub me/b")
    assert hub.files.keys() == {"b[1].gguf"}


def test_an_upload_that_drops_is_retried(hub, tmp_path, monkeypatch):
    ft.save(tmp_path / "model", ft.load("tiny-llama"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.dropping = ["/preupload/"] * 3
    assert ft.io.push(tmp_path / "model", "me/a") == f"{hub.url}/me/a"
    assert not hub.dropping and hub.files == {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    hub.dropping = ["/commit/"] * 99
    with pytest.raises(ft.InputError, match="The model is safe in"):
        ft.io.push(tmp_path / "model", "me/a")
    hub.dropping, hub.files = [], {}
    ft.io.push(tmp_path / "model", "me/a")
    assert "model.safetensors" in hub.files


@pytest.mark.parametrize("command", ["prune-train", "diagnose", "pretrain", "connectome", "shrink -s 50"])
def test_a_push_that_cannot_work_is_refused_before_training(command, hub, refused, monkeypatch, tmp_path):
    assert "owner/name" in refused(command, "--model tiny-llama --push-to-hub a/b/c")
    monkeypatch.setenv("HF_TOKEN", "bad")
    assert "does not accept the token" in refused(command, "--model tiny-llama --push-to-hub me/a")
    monkeypatch.delenv("HF_TOKEN")
    assert "HF_TOKEN" in refused(command, "--model tiny-llama --push-to-hub me/a")
    assert not hub.created and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "token",
    [{"role": "read"}, {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": ["repo.content.read"]}]}}],
)
def test_a_token_that_may_only_read_is_refused_at_the_start(token, hub, refused, tmp_path):
    hub.token = token
    assert "may only read" in refused("pretrain --model tiny-llama --push-to-hub me/a --out run")
    assert not (tmp_path / "run").exists()


def test_a_push_sends_the_model_and_nothing_that_lies_beside_it(hub, tmp_path):
    ft.save(model := tmp_path / "model", ft.load("tiny-llama"))
    expected = {file.name for file in model.iterdir()} | {"LICENSE", "README.md", "adapter_config.json"}
    (model / "notes").mkdir()
    for name in ("customers.jsonl", "train.sh", "notes/config.json", "tokenizer_corpus.txt", "LICENSE_KEY.txt"):
        (model / name).write_text("canary")
    (model / "LICENSE").write_text("Terms")
    (model / "README.md").write_text(FIRST_FORMAT_CARD)
    for name, key in {"config.json": "_name_or_path", "tokenizer_config.json": "name_or_path"}.items():
        (model / name).write_text(json.dumps(read_json(model / name) | {key: "/canary"}))
    (model / "adapter_config.json").write_text('{"base_model_name_or_path": "/home/canary"}')
    ft.io.push(model, "me/a")
    assert hub.files.keys() == expected
    assert [name for name, content in hub.files.items() if b"canary" in content] == []


def test_a_push_deletes_the_weights_of_another_layout(hub, tmp_path):
    ft.save(tmp_path / "model", ft.load("tiny-llama"))
    stale = {"model-00001-of-00002.safetensors", "model.safetensors.index.json", "functrain.steps"}
    hub.files = dict.fromkeys([*stale, "model.safetensors", "figure.png"], b"")
    ft.io.push(tmp_path / "model", "me/a")
    assert hub.deleted == stale


def test_a_run_folder_is_not_pushed(hub, cli, corpus):
    cli("pretrain --model tiny-llama --steps 1 --batch-size 2 --out run --data", corpus)
    with pytest.raises(ft.InputError, match="holds no weights"):
        ft.io.push("run", "me/a")
    assert not hub.created


def test_a_run_with_several_files_pushes_all_of_them_with_its_card(hub, cli):
    hub.files = dict.fromkeys(["tiny-qwen2-w8a16/model-00001-of-00002.safetensors", "other/model.safetensors"])
    cli("quantize --model tiny-qwen2 --format q8_0 w8a16 --length 16 --calib-size 2 --out run --push-to-hub me/a")
    at_the_top = {name for name in hub.files if "/" not in name}
    assert at_the_top == {"README.md", "tiny-qwen2-q8_0.gguf", "tiny-qwen2-q8_0.Modelfile"}
    assert {"tiny-qwen2-w8a16/model.safetensors", "tiny-qwen2-w8a16/config.json"} <= hub.files.keys()
    assert hub.deleted == {"tiny-qwen2-w8a16/model-00001-of-00002.safetensors"}
    assert b"(./tiny-qwen2-w8a16)" in hub.files["README.md"]
