"""Teach SmolLM2-135M-Instruct five tools, fully and with LoRA, and score its calls on wordings that it has not seen.

The requests come from examples/tool_requests.py. Each export answers through transformers' own `generate`, and an
answer counts if it is the very call and then stops. Running it again resumes.
"""

import argparse
import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import functrain as ft

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = runpy.run_path(str(Path(__file__).parents[1] / "examples/tool_requests.py"))


@torch.no_grad()
def exact_match(folder: Path, records: list[dict[str, Any]]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    right = 0
    for start in range(0, len(records), 50):
        turns = [record["messages"] for record in records[start : start + 50]]
        how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        asked = tokenizer.apply_chat_template([own[:1] for own in turns], **how)
        written = model.generate(**asked, max_new_tokens=60, do_sample=False)[:, asked["input_ids"].shape[1] :]
        for own, answer in zip(turns, tokenizer.batch_decode(written), strict=True):
            right += answer.startswith(REQUESTS["as_text"](own[1]) + "<|im_end|>")
    return right / len(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tool-calls"))
    parser.add_argument("--rows", nargs="+", default=["before", "lora", "full"])
    options = parser.parse_args()
    out = options.out
    REQUESTS["write"](out)
    tests = {name: json.loads((out / f"{name}.json").read_text()) for name in ("seen", "held-out")}
    for row in options.rows:
        if row == "before":
            ft.save(out / row / "model", ft.load(MODEL).with_chat_template("chatml"), overwrite=True)
        else:
            words = f"finetune --model {MODEL} --chat-template chatml --epochs 1 --eval-windows 32"
            words += " --lora-rank 16" * (row == "lora")
            command = [sys.executable, "-m", "functrain_recipes", *words.split(), "--data", out / "train.json"]
            subprocess.run([*command, "--out", out / row], check=True, stdout=sys.stderr)
        scores = (f"{name} {exact_match(out / row / 'model', own):.1%}" for name, own in tests.items())
        print(f"{row:<8}", *scores, sep="   ", flush=True)


if __name__ == "__main__":
    main()
