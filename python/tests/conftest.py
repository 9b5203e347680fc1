"""Tests that take `device` run on the CPU, and on a GPU if PyTorch sees one."""

import random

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
