"""What the docstrings' examples may take for granted."""

from pathlib import Path

import pytest
import torch

import functrain as ft


@pytest.fixture(autouse=True)
def examples_run_in_an_empty_folder(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(ft=ft, torch=torch, Path=Path)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
