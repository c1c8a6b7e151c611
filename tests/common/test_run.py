"""Schedules, checkpoint selection, resuming and refusals, with Barlow Twins as the method."""

import errno
import itertools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    assert_identical,
    assert_same_run,
    contents,
    for_pretraining,
    read_csv,
    steer,
    stop_at,
    toy_flags,
    train,
    write_vtab,
)

import barlow
import common
import probe
from small_data_ssl import machine, run_folder
from small_data_ssl.cli import InputError
from small_data_ssl.log import is_rising


@pytest.fixture
def steps(monkeypatch):
    """What each step saw, recorded just before its update."""
    seen = []

    def record(run):
        parameter = run.encoder.pos_embed
        moment = run.opt.state.get(parameter, {}).get("exp_avg", torch.zeros(()))
        place = {
            "stage": run.state.stage,
            "step": run.state.step,
            "lr": run.opt.param_groups[0]["lr"],
        }
        seen.append(place | {"tensors": (parameter.detach().clone(), moment.clone())})

    steer(monkeypatch, record)
    return seen


def test_wsd_rates_at_the_thesis_settings():
    cfg = common.Config()
    rates = common.main_rates(cfg, 4000)
    assert rates[0] == pytest.approx(1e-6) and rates[249] == pytest.approx(2.5e-4)
    assert set(rates[499:]) == {5e-4}
    assert [len(common.cooldown_rates(cfg, best)) for best in (16, 2320, 10_000)] == [
        500,
        500,
        2000,
    ]
    assert common.cooldown_rates(cfg, 2320)[::125] == pytest.approx(
        [5e-4, 2.5e-4, 1.46447e-4, 0.66987e-4], rel=1e-4
    )
    assert common.cooldown_rates(cfg, 99)[0] == pytest.approx(1e-4)  # no jump out of the warm-up


def test_cosine_equals_torchs(data, steps):
    run = train(data, flags="--schedule cosine --eval-every 3")
    opt = torch.optim.SGD([torch.zeros(1)], 5e-4)
    theirs, expected = (
        torch.optim.lr_scheduler.CosineAnnealingLR(opt, 6),
        [1.25e-4, 2.5e-4, 3.75e-4, 5e-4],
    )
    for _ in range(6):
        expected += theirs.get_last_lr()
        opt.step()
        theirs.step()
    assert [step["lr"] for step in steps] == pytest.approx(expected)
    assert torch.load(run / "final.pt")["step"] == 10
    assert [row["epoch"] for row in read_csv(run / "log.csv") if row["knn"]] == ["0", "3", "5"]


@pytest.mark.parametrize(
    ("scores", "best"),
    [([1, 9, 1, 1, 6, 6, 6, 2], 6), ([5, 1, 1], 0), ([1, 2, 3], 2), ([0.1] * 5, 0)],
)
def test_best_evaluation_is_the_first_highest_trailing_mean(scores, best):
    assert common.best_evaluation(scores) == best


def test_each_monitor_rewinds_to_its_own_best_and_cools_down(data, steps, monkeypatch):
    steer(monkeypatch, knn=[99, 1, 5, 6, 0, 4], monitor_knn=[0, 1, 2, 3, 4, 0])
    run = train(data, flags=f"--monitor {data}")
    for stage, best, name in (
        ("cooldown", 6, "final.pt"),
        ("cooldown_monitor", 8, "final_monitor.pt"),
    ):
        cooling = [step for step in steps if step["stage"] == stage]
        assert [step["step"] for step in cooling] == list(range(best, best + 5))
        assert [s["lr"] for s in cooling] == pytest.approx(
            [5e-4 * (1 - (i / 5) ** 0.5) for i in range(5)]
        )
        assert_identical(cooling[0]["tensors"], steps[best]["tensors"])  # weights, and Adam's state
        assert torch.load(run / name)["step"] == best + 5


def test_epochs_past_the_peak_leave_no_trace_in_the_final_weights(data, monkeypatch):
    finals = []
    for epochs in (4, 8):
        steer(monkeypatch, knn=[0, 1, 5, 6, 0])
        run = train(data, f"run{epochs}", f"--epochs {epochs}")
        assert torch.load(run / "stable.pt")["step"] == 2 * epochs
        finals.append(torch.load(run / "final.pt")["model"])
    assert_identical(*finals)


def test_second_monitor_scores_vtab_validation_and_changes_nothing_else(data, finished):
    bundle = write_vtab(Path("bundle"), ["cifar", "eurosat"], images_per_list=12)
    for task in ("cifar", "eurosat"):  # 12 of each class, so that a class can win a vote of 20
        shutil.copy(bundle / task / "train800val200.txt", bundle / task / "train800.txt")
    (bundle / "eurosat/val200.txt").write_text("val200/0.png 0\nval200/1.png 0\n")  # one is wrong
    run = train(data, flags="--monitor bundle")
    assert {row["monitor_knn"] for row in read_csv(run / "log.csv")} == {"75.0"}
    assert_identical(*(torch.load(r / "final.pt")["model"] for r in (run, finished("barlow"))))


def test_without_readings_the_cooldown_starts_from_the_last_step(data, steps):
    run = train(data, flags="--eval-every 0 --save-every 0")
    assert [step["step"] for step in steps] == list(range(15))
    visible = sorted(name for name in os.listdir(run) if not name.startswith("."))
    assert visible == ["final.pt", "last.pt", "log.csv", "run.json", "stable.pt"]
    assert {row["knn"] + row["effective_rank"] for row in read_csv(run / "log.csv")} == {""}


def test_a_few_unlabelled_images_train(data, capsys):
    shutil.copytree(data / "train/class0", "flat")
    run = train(Path("flat"), flags="--n 6")
    said = capsys.readouterr().err
    assert "kNN is off" in said and "shrinks from 8 to 6" in said and "cooldown from step 5" in said
    assert all(row["effective_rank"] and not row["knn"] for row in read_csv(run / "log.csv"))


def test_every_epoch_shows_the_nested_subset_once_in_a_new_order(data, monkeypatch):
    batches, views = [], barlow.Model.views
    monkeypatch.setattr(barlow.Model, "views", lambda m, x: batches.append(x) or views(m, x))
    train(data, flags="--epochs 2 --seed 7")
    images, _ = for_pretraining(str(data), 32, "cache")
    subset = images.pixels[common.nested_order(images.labels, 7)[:16]] / 255
    first, second = torch.cat(batches[:2]), torch.cat(batches[2:4])
    assert not torch.equal(first, second)
    assert_identical([first.unique(dim=0), second.unique(dim=0)], 2 * [subset.unique(dim=0)])


def test_more_epochs_extend_a_finished_run(data, finished, steps):
    shorter = contents(train(data, flags="--epochs 3"))
    steps.clear()
    run = train(data)
    assert steps[0]["step"] == 6
    for name, kept in (("final.pt", "final_3_epochs.pt"), ("log.csv", "log_3_epochs.csv")):
        assert (run / kept).read_bytes() == shorter[name]
        (run / kept).unlink()
    assert_same_run(run, finished("barlow"))


def test_a_finished_run_is_left_alone_even_if_its_images_moved(data, finished, steps):
    run = shutil.copytree(finished("barlow"), Path("run"))
    before = contents(run)
    steps.clear()
    train(shutil.copytree(data, Path("moved")))
    assert not steps and contents(run) == before


@pytest.mark.parametrize("share", [math.inf, 1e-9])  # last.pt after every epoch, or hardly ever
def test_a_full_disk_at_any_save_leaves_a_run_that_resumes(data, monkeypatch, share):
    steer(monkeypatch, saving_share=share)
    flags = f"--monitor {data} --n 8 --epochs 2 --min-cooldown-steps 2 --image-size 8"
    unbroken = train(data, "unbroken", flags)
    for failing in itertools.count():
        count = itertools.count()

        def sync(_, count=count, failing=failing):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync)
        try:
            train(data, f"run{failing}", flags)
            break
        except OSError:
            assert_same_run(train(data, f"run{failing}", flags), unbroken)
            shutil.rmtree(f"run{failing}")
    assert failing >= 10


def test_a_non_finite_loss_names_its_step_and_keeps_the_last_good_checkpoint(
    data, finished, monkeypatch
):
    unbroken, count, loss = finished("barlow"), itertools.count(1), barlow.barlow_loss
    steer(monkeypatch, saving_share=math.inf)
    monkeypatch.setattr(
        barlow, "barlow_loss", lambda *a: loss(*a) * (math.nan if next(count) == 5 else 1)
    )
    with pytest.raises(FloatingPointError, match="loss is not finite by step 6;"):
        train(data)
    assert_identical(
        torch.load("run/last.pt")["model"], torch.load(unbroken / "epoch_0002.pt")["model"]
    )


@pytest.mark.parametrize(("lr", "what"), [("1e30", "features"), ("inf", "weights")])
def test_an_update_that_ruins_the_weights_is_not_saved(data, lr, what):
    with pytest.raises(FloatingPointError, match=f"{what} are not finite by step 1;"):
        train(data, flags=f"--lr {lr} --n 8")
    assert torch.load("run/last.pt")["step"] == 0


def test_fp16_clips_true_gradients_and_saves_its_scale(data, finished, monkeypatch):
    scaler = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda *a, **k: scaler(*a, init_scale=4, **k))
    run = train(data, flags="--precision fp16 --epochs 1 --eval-every 0 --min-cooldown-steps 0")
    norms = [float(read_csv(r / "log.csv")[1]["grad_norm"]) for r in (run, finished("barlow"))]
    assert norms[0] == pytest.approx(norms[1], rel=0.2)
    assert torch.load(run / "last.pt")["scaler"]["scale"] == 4


def test_progress_and_collapse_are_shown(data, monkeypatch, capsys):
    steer(monkeypatch, knn=[12, 34], effective_rank=[5, 4, 1.2])
    train(data)
    said = capsys.readouterr().err
    assert "cpu, fp32" in said and "kNN 34.0% (step 0: 12.0%)" in said
    assert said.count("collapse") == 1 and "collapse at step 4" in said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--n 41", "--n 41 is out of range: .* has 40"),
        ("--n 0", "--n: must be 2 or more"),
        ("--n -5", "--n: must be 2 or more"),
        ("--lr nan", "--lr: must be 0 or more"),
        ("--min-crop 25", "--min-crop: must be from 0 to 1"),
        ("--clip 0", "--clip: must be 1e-06 or more"),
        ("--data nowhere", "nowhere does not exist"),
        ("--image-size 30", "no multiple of the patch"),
        ("--device gpu", "--device gpu is not usable"),
        ("--monitor vtab --eval-every 0", "--monitor needs evaluations"),
        ("--lr 0.001 --seed 1", "made with --seed 42, not 1; --lr 0.0005, not 0.001"),
        ("--epochs 4", "made with --epochs 5, not 4"),
        ("--data other", "made with other images"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(data, finished, flags, cause):
    run = shutil.copytree(finished("barlow"), Path("run"))
    shutil.copytree(data / "val", "other")
    before = contents(run)
    with pytest.raises(InputError, match=cause) as error:
        train(data, flags=flags)
    assert "\n" not in str(error.value) and contents(run) == before


def test_results_without_last_pt_are_not_overwritten(data, finished):
    (shutil.copytree(finished("barlow"), Path("run")) / "last.pt").unlink()
    with pytest.raises(InputError, match="no last.pt"):
        train(data)


def test_a_mistake_on_the_command_line_is_one_line_and_a_failure(data):
    command = [sys.executable, ROOT / "barlow.py", *toy_flags("barlow", data, "run", "--data gone")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and not os.listdir()
    assert result.stderr.startswith("error: gone does not exist") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"epochs": 2000, "device": "cpu"}, "barlow_n4000_seed43"),
        ({"lr": 1e-3, "data": "my/scans/"}, "barlow_n4000_seed43_data-scans_lr-0.001"),
        (barlow.SMALL_RECIPE | {"steps": 9}, "barlow_n4000_seed43_small_steps-9"),
        ({"epochs": 9, "schedule": "cosine"}, "barlow_n4000_seed43_epochs-9_schedule-cosine"),
    ],
)
def test_default_folder(settings, name):
    cfg = barlow.Config(n=4000, seed=43, **settings)
    assert run_folder.path_of(cfg, "barlow") == Path("runs", name)


@pytest.mark.parametrize(
    ("device", "native", "expected"),
    [
        ("cuda", True, "bf16"),
        ("cuda", False, "fp16"),
        ("cpu", True, "bf16"),
        ("cpu", False, "fp32"),
        ("mps", True, "fp32"),
    ],
)
def test_precision_follows_the_hardware_not_emulation(monkeypatch, device, native, expected):
    def is_supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert machine.pick_precision(torch.device(device)) == expected


def test_a_budget_of_steps_is_exact(data, steps):
    run = train(data, flags="--schedule cosine --steps 7 --epochs 1")
    assert len(steps) == torch.load(run / "final.pt")["step"] == 7
    assert steps[-1]["lr"] == pytest.approx(5e-4 * (1 + math.cos(math.pi * 2 / 3)) / 2)


@pytest.mark.parametrize(("schedule", "stop", "final"), [("cosine", 4, 4), ("wsd", 5, 11)])
def test_patience_stops_early_and_keeps_the_best(data, monkeypatch, schedule, stop, final):
    steer(monkeypatch, knn=[0, 1, 5, 4, 0])  # highest at epoch 2; smoothed, at 3
    run = train(data, flags=f"--schedule {schedule} --epochs 9 --patience 2 --save-every 1")
    assert max(run.glob("epoch_*")).name == f"epoch_{stop:04d}.pt"
    assert torch.load(run / "final.pt")["step"] == final


def test_patience_needs_readings(data):
    with pytest.raises(InputError, match="--patience needs kNN"):
        train(data, flags="--patience 2 --eval-every 0")


def test_ramps_end_with_the_latest_possible_cooldown(data, monkeypatch):
    seen = []
    steer(monkeypatch, lambda run: seen.append(run.progress))
    train(data, flags="--epochs 2 --eval-every 0 --min-cooldown-steps 2")
    assert seen == [step / 6 for step in range(6)]


@pytest.mark.parametrize("steps", [5, 300, 4000, 400_000])
def test_by_default_a_teacher_forgets_its_initial_weights(steps, capsys):
    momentum = common.starting_momentum(None, steps)
    assert math.prod(common.cosine(momentum, 1, s / steps) for s in range(steps)) < 0.01
    assert (momentum == 0.996) == (steps >= 4000) and not capsys.readouterr().err


def test_a_chosen_momentum_is_kept_but_warned_about(capsys):
    assert common.starting_momentum(0.996, 300) == 0.996
    left = math.prod(0.996 + 0.004 * s / 300 for s in range(300))
    assert f"about {left:.0%} its random initial weights" in (said := capsys.readouterr().err)
    common.starting_momentum(float(said.split("--momentum")[1].split()[0]), 300)  # its advice
    assert not capsys.readouterr().err


def test_a_cosine_that_never_starts_is_warned_about(data, capsys):
    train(data, flags="--schedule cosine --epochs 2 --eval-every 0")
    assert "all 4 steps are warm-up" in capsys.readouterr().err


def test_a_best_checkpoint_newer_than_last_pt_is_not_forgotten(data, monkeypatch, capsys):
    """On a GPU, the steps up to it would not come out the same a second time."""
    steer(monkeypatch, saving_share=1e-9)
    steer(monkeypatch, knn=[0, 1, 9, 0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        steer(patch, stop_at(5))
        train(data)
    assert torch.load("run/last.pt")["step"] == 0
    train(data)
    said = capsys.readouterr().err
    assert "resuming from step 4" in said and "cooldown from step 4" in said


@pytest.mark.parametrize("n", [8, 40])
def test_eval_steps_monitors_every_size_equally_often(data, n):
    log = read_csv(train(data, flags=f"--n {n} --steps 9 --eval-steps 3") / "log.csv")
    evaluated = [row["step"] for row in log if row["knn"] and row["phase"] != "cooldown"]
    assert evaluated == ["0", "3", "6", "9"]


def test_a_run_rewinds_and_resumes_in_the_middle_of_an_epoch(data, monkeypatch, steps):
    steer(monkeypatch, knn=[0, 9, 1, 1])
    train(data, flags="--n 40 --steps 9 --eval-steps 3")
    assert [step["step"] for step in steps] == [*range(9), *range(3, 8)]
    assert_identical(steps[9]["tensors"], steps[3]["tensors"])


def test_rising_is_a_slope_of_over_two_standard_errors_in_the_last_half():
    stats = pytest.importorskip("scipy.stats")
    curves = (torch.randn(200, 20) + torch.rand(200, 1) * torch.arange(20) / 2).tolist()
    lines = [stats.linregress(range(10), curve[10:]) for curve in curves]
    expected = [line.slope > 2 * line.stderr for line in lines]
    assert list(map(is_rising, curves)) == expected and 50 < sum(expected) < 150
    assert is_rising([7.1] * 20) is False and is_rising([1, 2, 3, 4, 5]) is None


@pytest.mark.parametrize(("late", "rising"), [([5, 6, 7.2, 8], "1"), ([8, 8.2, 7.9, 8], "0")])
def test_a_score_says_whether_its_run_was_still_rising(data, monkeypatch, late, rising):
    steer(monkeypatch, knn=[0, 1, 2, 3, 4, *late, 99])  # the last is the cooldown's
    run = train(data, flags="--steps 8 --eval-steps 1")
    probe.main([str(run / "final.pt"), "--data", str(data), "--protocol", "knn"])
    assert read_csv("runs/probe.csv")[0]["rising"] == rising
