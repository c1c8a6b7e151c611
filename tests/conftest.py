import functools
import itertools
import multiprocessing
import os
import sys

import pytest
import torch
from helpers import scrambled, train

from small_data_ssl.shapes import draw_shapes

if "TEST_DEVICE" not in os.environ:  # see test_device.py
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly calls its maker's server
torch.set_num_threads(1)  # the tensors here are too small for a second thread to pay


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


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
        draw_shapes(f"{split}{i}{label}").save(root / split / f"class{label}/{i}.png")
    return root


@pytest.fixture(scope="session")
def finished(data):
    """method -> the folder of its unbroken toy run. Tests must not change it."""
    return functools.cache(lambda method: train(data, data.parent / method, method=method))


@pytest.fixture(scope="session")
def processes():
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # Saves 5 s a process. The server cannot import our own modules unless they are installed.
    multiprocessing.set_forkserver_preload(["torchvision", "torch._dynamo", "pytest"])
    return multiprocessing.get_context("forkserver")


@pytest.fixture
def hub(monkeypatch):
    """timm's own architectures and settings, with made-up weights in place of a download."""
    timm = pytest.importorskip("timm")
    create = timm.create_model

    def made_up(name, pretrained=False, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return scrambled(create(name, **options))

    monkeypatch.setattr(timm, "create_model", made_up)
    return timm
