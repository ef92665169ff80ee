"""The docs' code runs, and their links lead somewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import functrain as ft
from helpers import CONFIGS, bundle_of

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if "```python" in text))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), {})


SHORTENED = {
    "demo": "--steps 4",
    "prune-train": "--steps 20 --length 32",
    "diagnose": "--steps 3 --length 32",
    "connectome": "--steps 2 --length 32 --num-generations 2",
    "pretrain": "--steps 2 --length 32",
    "shrink": "--steps 2 --length 32 --prune-tokens 256",
    "compress": "--length 32",
    "quantize": "--length 32",
    "compare": "--length 32",
    "finetune": "--steps 2",
    "eval": "--max-new-tokens 4",
}


def commands(page):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGES[page]))
    return [shlex.split(line, comments=True) for line in blocks.splitlines() if re.match("functrain|torchrun", line)]


@pytest.mark.parametrize("page", sorted(filter(commands, PAGES)))
def test_the_commands_run(page, corpus, cli, tmp_path, monkeypatch):
    """With few steps, and with stand-ins for the model to download and for the reader's files."""
    monkeypatch.chdir(tmp_path)
    ft.save("HuggingFaceTB/SmolLM2-135M", bundle_of(CONFIGS["llama"] | {"max_position_embeddings": 256}))
    if "ibm-granite" in PAGES[page]:
        mixture = ft.models.SIZES["tiny-granitemoe"] | {"num_local_experts": 32}
        ft.save("ibm-granite/granite-3.1-1b-a400m-instruct", bundle_of(mixture))
    for name in ("my_code/a.py", "my_text/a.txt", "large_corpus/a.txt", "small_corpus.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(corpus, name)
    for name in ("train.json", "eval.json"):
        Path(name).write_text(json.dumps([{"instruction": f"Say {n}", "output": f"{n}"} for n in range(9)]))
    for program, *words in commands(page):
        if program == "torchrun":
            subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True)
        else:
            cli(shlex.join(words), SHORTENED.get(words[0], ""))
    assert list(Path("runs").glob("*/report.html"))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if heading else []
        assert heading in ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)], path
