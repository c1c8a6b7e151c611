"""That the benchmark and gpu-check measure what they say. Nothing here asserts a speed."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, read_csv

from benchmarks import gpu_check, held_out, speed
from small_data_ssl.cli import InputError
from small_data_ssl.images import sources
from small_data_ssl.images.store import Reading


def test_the_clock_leaves_out_the_warm_up(monkeypatch):
    clock = speed.Clock(torch.device("cpu"), warm_up=2, steps=3)
    monkeypatch.setattr(speed, "now", lambda _: clock.count)
    with pytest.raises(speed.Enough):
        while True:
            clock.tick()
    assert clock.times == [0, 2, 5]


def test_a_barlow_step_is_about_a_teraflop():
    tokens, block = 500 * 65, 2 * 12 * 192**2 + 4 * 65 * 192
    last = 2 * 2 * 192**2  # of the last block, only keys and values are needed for every token
    counted = speed.arithmetic("barlow", SimpleNamespace(arch="tiny", batch_size=None))
    assert counted == pytest.approx(3 * tokens * (11 * block + last), rel=0.04)


def test_one_pass_over_both_views_halves_the_encoders_launches(monkeypatch):
    args = SimpleNamespace(arch="tiny", batch_size=None)
    one = speed.launches("barlow", args)
    monkeypatch.setattr(speed.common, "each_view", lambda encoder, *views: map(encoder, views))
    saved = speed.launches("barlow", args) - one
    assert saved > 12 * (12 + 8)  # in each block, a sum for each weight and 8 products or more


@pytest.mark.parametrize(
    ("share", "gain", "passed"), [(0.4, 2, True), (0.39, 9, False), (0.9, 1.9, False)]
)
def test_gpu_check_asks_for_a_share_of_the_card_and_twice_the_tuned_peer(
    share, gain, passed, monkeypatch
):
    def rows(args):
        known = {
            "barlow:ours": {"matmul_share": share},
            "barlow:tuned": {"ours_is_faster_by": gain},
        }
        return [known.get(case, {}) for case in args.cases]

    monkeypatch.setattr(speed, "measure", rows)
    assert (
        gpu_check.benchmark(SimpleNamespace(device="cpu", flags=[], compiles=True))["passed"]
        == passed
    )


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("case", [c for c in speed.CASES if c != "barlow:tuned"])
def test_each_case_runs(case, monkeypatch, data):
    for peer in ("lightly", "timm", "transformers"):
        pytest.importorskip(peer)
    images = sources.one_task(str(data), Reading(64, data.parent / "cache"))["train"]
    images = images[torch.arange(2000) % 40]
    monkeypatch.setattr(sources, "one_task", lambda *_: {"train": images, "val": images})
    monkeypatch.setitem(speed.common.VITS, "micro", (16, 1, 2, 8))
    monkeypatch.setattr(speed.machine, "can_compile", lambda _: False)  # or each takes minutes
    ticks = iter([100, 107, 109])
    monkeypatch.setattr(speed, "now", lambda _: next(ticks))
    flags = "--arch micro --batch-size 4 --steps 1 --device cpu".split()
    timing = speed.run_case(speed.parse([case, *flags]))
    warm_up = 1 if case.startswith(("monitor", "probe")) else 3  # steps of 2 s, within those 7 s
    warm_up = 3.5 if case.endswith("small") else warm_up  # its ten leave nothing for compiling
    assert (timing["first"], timing["seconds"], timing["compile"]) == (100, 2, 7 - 2 * warm_up)


def test_the_table_has_ratios_and_names_a_failure(monkeypatch):
    def child(command, **_):
        seconds = {"barlow:ours": 2, "barlow:thesis": 7}.get(command[4])
        timing = json.dumps({"seconds": seconds, "first": 0, "compile": 0, "peak": 1})
        return SimpleNamespace(returncode=not seconds, stdout=timing, stderr="...\nno compiler\n")

    monkeypatch.setattr(speed.subprocess, "run", child)
    monkeypatch.setattr(speed, "matmul_rate", lambda *_: 1e12)
    monkeypatch.setattr(sources, "one_task", lambda *_: None)
    speed.main(speed.CASES[:3])
    ours, thesis, tuned = read_csv("runs/benchmark.csv")
    assert (thesis["ours_is_faster_by"], tuned["error"]) == ("3.5", "no compiler")
    assert float(ours["matmul_share"]) == pytest.approx(0.52, abs=0.02)


def test_gpu_check_judges_a_run_and_writes_one_file(data, monkeypatch):
    with pytest.raises(InputError, match="needs a CUDA GPU"):
        gpu_check.main([])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    toy = "--n 8 --image-size 8 --epochs 3 --eval-every 1 --min-cooldown-steps 1"
    flags = ["--parts", "barlow", "--device", "cpu", "--data", str(data), "--flags=--arch micro"]
    with pytest.raises(SystemExit):  # a toy run is not the authors'
        gpu_check.main([*flags, f"--barlow-flags={toy}"])
    result = json.loads(Path("runs/gpu-check.json").read_text())["barlow"]
    assert len(result["knn"]) == 3 and result["peak_knn"] == pytest.approx(sum(result["knn"]) / 3)
    assert not result["passed"]


def test_the_held_out_knn_leaves_each_image_out_of_its_own_vote():
    neighbors = pytest.importorskip("sklearn.neighbors")
    labels = torch.arange(120) % 3
    x = torch.randn(120, 5) + labels[:, None]
    votes = neighbors.KNeighborsClassifier(20).fit(x, labels).predict(None)
    expected = 100 * (votes == labels.numpy()).mean()
    assert held_out.leave_one_out_knn(x, labels) == pytest.approx(expected)


def test_the_held_out_images_are_those_that_the_run_did_not_see(finished, data, monkeypatch):
    path, seen = finished("barlow") / "final.pt", []
    features = held_out.common.features
    monkeypatch.setattr(held_out.common, "features", lambda e, x: seen.append(x) or features(e, x))
    held_out.score(path, 24)
    trained, _ = held_out.common.subset(held_out.common.Config(16, data=str(data), image_size=32))
    assert len(torch.cat([trained.pixels, seen[0].pixels]).unique(dim=0)) == 16 + 24
    with pytest.raises(held_out.InputError, match="only 24 training images unseen"):
        held_out.score(path, 25)


def test_the_two_losses_are_means_over_all_seen_and_as_many_unseen_images(finished, monkeypatch):
    path = finished("barlow") / "final.pt"
    model, cfg = held_out.scripts.rebuild(held_out.run_folder.load(path))
    model.views, model.forward = lambda x: (x,), torch.mean  # a loss that is known: the brightness
    monkeypatch.setattr(held_out.scripts, "rebuild", lambda saved: (model, cfg))
    groups = held_out.common.subset(cfg)[0], held_out.unseen_images(path, 16)
    own, unseen = (images.pixels.float().mean().item() / 255 for images in groups)
    assert held_out.losses(path) == pytest.approx([own, unseen]) and own != pytest.approx(unseen)
