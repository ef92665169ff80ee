import os
import re
import shlex
from types import SimpleNamespace

import pytest
import torch

from functrain_recipes.cli import main

# The workers share the cores, and a resumed process must use as many threads as the one that it continues.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave the GPUs visible, for tests/gpu")


collect_ignore = ["run_converter.py", "run_mlx.py"]  # These are scripts, which run in other processes.


def pytest_configure(config):
    if not config.getoption("--gpu"):  # a command would take one, and most tests expect a CPU's bits
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


SLOW = """
    ranks docs release upgrade ecosystem examples notebooks finetune finetune_data folder verdict quantize shrink
    optimizers faults resume driver paged shrink_to_a_goal connectome devices gguf_tokenizers properties pass_properties
""".split()  # noqa: SIM905
"""The files that take longest, so that the others take under ten minutes on two cores."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.path.stem.removeprefix("test_") in SLOW):
        item.add_marker("slow")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and requires its exit status. Strings are split as a shell would."""

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            main([word for a in arguments for word in (shlex.split(a) if isinstance(a, str) else [str(a)])])
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        out, err = capsys.readouterr()
        assert code == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must end in one plain message and status 2, and returns the message.

    About a mistake in the flags, the message is the box that tyro draws, and it is returned as one line.
    """

    def run(*arguments):
        err = cli(*arguments, status=2).err
        if err.count("For full helptext") == 1 and "Traceback" not in err:
            return " ".join(re.sub(r"-{3,}", " ", err).split())
        messages = [line for line in err.splitlines() if line.startswith("functrain")]
        assert len(messages) == 1 and err.endswith(messages[0] + "\n") and "Traceback" not in err, err
        return messages[0]

    return run


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    file = tmp_path_factory.mktemp("corpus") / "sums.txt"
    file.write_text(
        "".join(f"def f{a}_{b}():\n    return {a} + {b} == {a + b}\n" for a in range(15) for b in range(10))
    )
    return file
