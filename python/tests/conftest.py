"""Tests that take `device` run on the CPU, and on a GPU if PyTorch sees one."""

import random
import runpy
import sys
from pathlib import Path

import pytest
import torch

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NO_GPU)])
def gpu(request):
    with torch.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def run(monkeypatch, capsys):
    """Calls `main` of a program in the repository, and returns its status and its output."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        status = runpy.run_path(str(Path(__file__).parents[2] / program))["main"]()
        return status, capsys.readouterr().out

    return run
