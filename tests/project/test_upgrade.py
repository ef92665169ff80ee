"""The last release's manual and examples run today, once the changelog's upgrade steps are applied."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASE = "11c0c43"
DOCS = ["concepts", "curvature", "diagnostics", "ecosystem", "extending", "library", "optimizers", "ranks"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in DOCS)]
EXAMPLES = ["own_gradient", "own_optimizer", "own_overlay", "own_pass", "own_recipe", "own_score", "prune_a_convnet"]

STEPS = {
    "`ft.calibrate` is part of `ft.passes`": [(r"ft\.calibrate\.", "ft.passes.")],
    "`ft.compress` takes a bundle and returns one": [
        (r"ft\.compress\(base\.model, (\w+)\.params,", r"ft.compress(base.at(\1),"),
    ],
    "`ft.prune.narrow` is gone": [
        (
            r"ft\.prune\.narrow\(base\.model, (\w+)\.params, (\[batch\]|data\.calibration\(16\)), (.*?)\)\.params",
            r'ft.prune.shrink(base.at(\1), \2, ft.prune.Goal(\3), score="acts", drift=False, ridge=0.01).params',
        ),
    ],
}
"""For each row of the changelog that these programs need, the substitutions that carry out its step."""


def released(path):
    shown = subprocess.run(["git", "show", f"{RELEASE}:{path}"], cwd=ROOT, capture_output=True, encoding="utf-8")
    if shown.returncode and not (ROOT / ".git").exists():
        pytest.skip("this copy has no git history")
    assert shown.returncode == 0, shown.stderr
    return shown.stdout


def upgraded(code):
    for substitutions in STEPS.values():
        for pattern, replacement in substitutions:
            code = re.sub(pattern, replacement, code)
    return code


def test_the_changelog_has_each_step():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [row for row in STEPS if f"| {row} |" not in changelog] == []


@pytest.mark.parametrize("page", PAGES)
def test_its_python_blocks_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", released(page), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec(upgraded("\n".join(blocks)), {})


@pytest.mark.parametrize("example", EXAMPLES)
def test_its_examples_run(example, tmp_path, monkeypatch):
    script = tmp_path / f"{example}.py"
    script.write_text(upgraded(released(f"examples/{example}.py")), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    assert "ft" in runpy.run_path(str(script), run_name="__main__")
