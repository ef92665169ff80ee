"""llama.cpp's programs and its converter, as the oracle for GGUF files. `.ci/run` installs them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy
import pytest
import torch

from helpers import CONFIGS, OWN_CONFIGS

EXPORTED = CONFIGS | OWN_CONFIGS | {
    "mistral": CONFIGS["mistral"] | {"sliding_window": 64},
    "phi3": CONFIGS["phi3"] | {"sliding_window": 64},
    "phi3-short": CONFIGS["phi3-long"] | {"original_max_position_embeddings": 512, "max_position_embeddings": 2048},
    "mixtral": CONFIGS["mixtral"] | {"sliding_window": None},
    "smollm3": CONFIGS["smollm3"] | {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "olmo2-tied": CONFIGS["olmo2"] | {"tie_word_embeddings": True},
    "qwen3-untied": CONFIGS["qwen3"] | {"tie_word_embeddings": False},
    "neox-tied": CONFIGS["gpt_neox"] | {"tie_word_embeddings": True},
}  # fmt: skip
UNSUPPORTED = {"llama-yarn": "YaRN", "qwen3_moe-mixed": "dense layers among the experts"}
EXPORTED = {name: config for name, config in EXPORTED.items() if name not in UNSUPPORTED}

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity") and "CI" not in os.environ, reason="needs llama.cpp on the PATH"
)
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE") or Path(__file__).parents[1] / ".llama.cpp-source")
needs_converter = pytest.mark.skipif(
    not SOURCE.is_dir() and "CI" not in os.environ, reason="needs llama.cpp's source: make .llama.cpp-source"
)


def run(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-3000:]
    return done


def converted(*folders):
    """Return the F16 files that the converter makes of these folders."""
    run(sys.executable, Path(__file__).with_name("run_converter.py"), SOURCE, *folders)
    return [Path(f"{folder}.gguf") for folder in folders]


def answer_of_server(file, messages, **settings):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 100} | settings).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", body)
    request.add_header("Content-Type", "application/json")
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "-c", "1024", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
                except OSError as error:
                    assert getattr(error, "code", 503) == 503  # it is still loading
                    time.sleep(0.2)
        finally:
            server.kill()
    raise AssertionError("llama-server has exited")


def token_ids(file, text, folder):
    (folder / "prompt.txt").write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", file, "-f", folder / "prompt.txt", "--ids", "--no-escape").stdout)


def log_probabilities(file, bundle, corpus, length=64, chunks=4):
    """`llama-perplexity`'s of the file and ours of the bundle, in the second half of each chunk, which it scores.

    They come from the file that it saves, since it may exit before its last lines are printed.
    """
    saved, settings = file.with_suffix(".logits"), ["-c", length, "-b", length, "--chunks", chunks, "-t", 1]
    run("llama-perplexity", "-m", file, "-f", corpus, "--save-all-logits", saved, "--no-warmup", *settings)
    rows = torch.tensor(bundle.tokenizer.encode(corpus.read_text())[: length * chunks]).view(chunks, length)
    assert numpy.fromfile(saved, "i4", rows.numel(), offset=20).tolist() == rows.flatten().tolist()
    vocab = bundle.model.vocab
    record = numpy.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocab + vocab % 2)])
    found = numpy.fromfile(saved, record, offset=20 + 4 * rows.numel())
    theirs = torch.tensor(found["least"][:, None] + found["scale"][:, None] * found["codes"][:, :vocab])
    return theirs, bundle.model.apply(bundle.params, rows)[:, length // 2 : -1].log_softmax(2).flatten(0, 1)
