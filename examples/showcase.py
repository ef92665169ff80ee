"""From a Hub model to a small file that does one job: tune on tool calls, prune, quantize, and serve with llama.cpp.

Each stage is a command that you could type. The script resumes when it is run again, and ends with a table of sizes,
exact matches on wordings that no stage has seen, and speeds.
"""

import argparse
import json
import shutil
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import functrain as ft
import tool_requests
from functrain_recipes.cli import main as run_command

INSTALL = "micromamba create --name llama.cpp --channel conda-forge llama.cpp"
GREEDY = {"temperature": 0, "n_predict": 60}


def functrain(words: str, data: dict[Path, int], **paths: object) -> None:
    """Run a command. `data` has each source with its weight."""
    sources = [f"{path}:{weight}" for path, weight in data.items()]
    run_command([*words.split(), "--data", *sources, *(f"--{flag}={path}" for flag, path in paths.items())])


def make(options: argparse.Namespace) -> dict[str, Path]:
    """Run the stages, and return the GGUF file of each stage."""
    out = options.out
    records = options.out / "train.json"
    general = options.out / "general.jsonl"
    tuned = out / "tuned"
    pruned = out / "pruned"
    tool_requests.write(out, options.records)

    # 1. Teach the model the tools. The template is one that shows tool calls.
    functrain("finetune --chat-template chatml --epochs 1", {records: 1}, model=options.model, out=tuned)

    # A cut forgets whatever its text never needs, and new wordings need general English. The untuned model writes some.
    if not general.exists():
        ft.data.write_own_text(ft.load(options.model).with_chat_template("chatml"), general, 256, 48)
    rows = "--length 96 --batch-size 8 --calib-size 256"

    # 2. Cut on mostly general text, and then distil on mostly the job's. GGUF keeps widths that differ by layer.
    if not ft.run.finished_stages(pruned):
        cut = f"--max-parameters {options.parameters} --widths-by-layer --prune-shots 1"
        functrain(f"shrink --mode prune {cut} {rows}", {records: 1, general: 2}, model=tuned, out=pruned)
    functrain(f"shrink --mode ft --teacher self --steps {options.steps}", {records: 3, general: 1}, out=pruned)

    # 3. Give each matrix the type that serves both best, within the size.
    functrain(f"quantize --max-size {options.size} {rows}", {records: 1, general: 1}, model=pruned, out=out / "small")

    for name in ("tuned", "pruned"):
        run_command(["export", str(out / name), "--export-dtype", "float16", "--out", str(out / f"{name}.gguf")])
    return {"Tuned": out / "tuned.gguf", "Pruned": out / "pruned.gguf", "Quantized": out / "small/model.gguf"}


def without_functrain(out: Path) -> dict[str, Path]:
    """Make the tuned model as small as `llama-quantize` can in 4 bits, and in any type."""
    turns = (record["messages"] for record in json.loads((out / "train.json").read_text())[:256])
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    chats = (chat.format(question["content"], tool_requests.as_text(answer)) for question, answer in turns)
    (out / "train.txt").write_text("".join(chats))
    files = {kind: out / f"{kind}.gguf" for kind in ("IQ4_NL", "IQ1_S")}
    matrix = out / "imatrix.gguf"
    if not matrix.exists():
        text = ["-f", out / "train.txt", "--parse-special", "--no-ppl", "-c", "256"]
        subprocess.run(
            ["llama-imatrix", "-m", out / "tuned.gguf", "-o", matrix, *text], check=True, capture_output=True
        )
    for kind, file in files.items():
        how = ["--imatrix", matrix, "--token-embedding-type", "iq4_nl"]
        if kind == "IQ4_NL":
            how.append("--pure")
        subprocess.run(["llama-quantize", *how, out / "tuned.gguf", file, kind], check=True, capture_output=True)
    return {f"Tuned, then `llama-quantize` to {kind}": file for kind, file in files.items()}


def serve(file: Path, records: list[dict]) -> tuple[float, float]:
    """Return the share of answers that are exactly the call and then stop, and llama.cpp's tokens a second."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "-c", "256", "-np", "1"]

    def ask(path: str, body: dict | None = None) -> dict:
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode())
        try:
            return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120))
        except urllib.error.URLError:  # it is still loading, or it refuses a broken model's answer that is not text
            return {}

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not ask("health") and server.poll() is None:
                time.sleep(0.2)
            right = []
            speeds = []
            for question, answer in (record["messages"] for record in records):
                reply = ask("completion", ask("apply-template", {"messages": [question]}) | GREEDY)
                right.append(reply.get("content") == tool_requests.as_text(answer) and reply["stop_type"] != "limit")
                if reply:
                    speeds.append(reply["timings"]["predicted_per_second"])
            if server.poll() is not None:
                raise SystemExit(f"llama-server could not serve {file}.")
        finally:
            server.kill()
    return statistics.fmean(right), statistics.median(speeds or [0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/showcase"))
    parser.add_argument("--records", type=int, default=800, help="to tune on")
    parser.add_argument("--parameters", default="92M", help="after pruning")
    parser.add_argument("--steps", type=int, default=40, help="of training after pruning")
    parser.add_argument("--size", default="55MB", help="of the final file")
    parser.add_argument("--requests", type=int, default=200, help="held-out ones to ask each file")
    options = parser.parse_args()
    if not shutil.which("llama-server"):
        raise SystemExit(f"This needs llama.cpp on the PATH. Install it with: {INSTALL}")
    files = make(options) | without_functrain(options.out)
    held_out = json.loads((options.out / "held-out.json").read_text())[: options.requests]
    print("\n| Stage | MB | Exact match | Tokens a second |\n|---|---|---|---|")
    for stage, file in files.items():
        right, speed = serve(file, held_out)
        print(f"| {stage} | {file.stat().st_size / 1e6:.1f} | {right:.1%} | {speed:.0f} |", flush=True)


if __name__ == "__main__":
    main()
