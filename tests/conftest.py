import functools
import itertools
import multiprocessing
import os
import sys

import pytest
import torch
from helpers import train

import prepare

if "TEST_DEVICE" not in os.environ:  # see test_device.py
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly calls its maker's server
torch.set_num_threads(1)  # the tensors here are too small for a second thread to pay


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test is seeded, runs in its own empty folder, and sees the same plain CPU."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # no test cuts the power, and the wait adds up
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder of four classes, with 10 images of each in train/, val/ and test/."""
    root = tmp_path_factory.mktemp("toy") / "pictures"
    for split, label, i in itertools.product(("train", "val", "test"), range(4), range(10)):
        (root / split / f"class{label}").mkdir(parents=True, exist_ok=True)
        prepare.draw_shapes(f"{split}{i}{label}").save(root / split / f"class{label}/{i}.png")
    return root


@pytest.fixture(scope="session")
def finished(data):
    """method -> the folder of its unbroken toy run. Tests must not change it."""
    return functools.cache(lambda method: train(data, data.parent / method, method=method))


@pytest.fixture(scope="session")
def processes():
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["common"])  # saves 5 s a process
    return multiprocessing.get_context("forkserver")
