"""That the benchmark's cases run. Nothing here asserts a speed."""

import pytest
import torch

from benchmarks import speed
from small_data_ssl import data as datasets
from small_data_ssl.images import Reading


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("case", ["barlow:ours", "barlow:thesis", "mae:lightly", "probe:ours"])
def test_a_case_runs(case, monkeypatch, data):
    for peer in ("lightly", "timm", "transformers"):
        pytest.importorskip(peer)
    images = datasets.one_task(str(data), Reading(64, data.parent / "cache"))["train"]
    images = images[torch.arange(2000) % 40]
    monkeypatch.setattr(datasets, "one_task", lambda *_: {"train": images, "val": images})
    monkeypatch.setitem(speed.common.VITS, "micro", (16, 1, 2, 8))
    monkeypatch.setattr(speed.machine, "can_compile", lambda _: False)
    ticks = iter([100, 107, 109])
    monkeypatch.setattr(speed, "now", lambda _: next(ticks))
    flags = "--arch micro --batch-size 4 --steps 1 --device cpu".split()
    assert speed.run_case(speed.parse([case, *flags]))["seconds"] == 2
