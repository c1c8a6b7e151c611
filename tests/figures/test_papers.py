"""The papers' figures, from made-up runs and tables whose right points are known."""

import json
from pathlib import Path

import pytest
from helpers import drawn

import common
import plot
from small_data_ssl.figures import curves
from small_data_ssl.tables import write_csv


@pytest.mark.parametrize(
    ("knn", "images"), [(9.9, None), (10, 1000), (11.25, 2000), (17.5, 16_000), (18, None)]
)
def test_a_knn_is_worth_the_images_between_two_published_peaks(knn, images):
    assert curves.barlow_images(knn) == pytest.approx(images)


def test_close_readings_are_smoothed_as_in_the_thesis_and_distant_ones_are_not():
    assert curves.smoothed_peak([(0, 2), (4, 9), (8, 12), (12, 9), (16, 3)]) == 10
    assert curves.smoothed_peak([(0, 2), (16, 9), (32, 12), (48, 9)]) == 12


def test_the_figure_keeps_the_peak_apart_from_the_cooldown():
    rows = [(0, "warmup", 2), (20, "stable", 11.25), (40, "stable", 11), (25, "cooldown", 12.5)]
    log = [{"step": e, "epoch": e, "phase": phase, "knn": knn} for e, phase, knn in rows]
    write_csv(Path("run/log.csv"), log)
    about = {"method": "mae", "flags": "", "config": {"n": 1000, "seed": 1}}
    Path("run/run.json").write_text(json.dumps(about))
    knn, images = drawn(plot.main(["peaks", "run"])).values()
    assert knn["mae"] == {1000: 11.25} and knn["published: barlow"][4000] == 12.5
    assert images == {"mae": {1000: 2000}, "mae, after its cooldown": {1000: 4000}}


def run(name, log, flags="", **config):
    write_csv(Path(name, "log.csv"), [{"step": e, "epoch": e, "phase": p, **x} for e, p, x in log])
    about = {"method": "barlow", "flags": flags, "config": {"n": 8, "seed": 1} | config}
    Path(name, "run.json").write_text(json.dumps(about))
    return name


def table(*rows):
    usual = {"checkpoint": "a/final.pt", "method": "barlow", "n": 8, "seed": 1, "epoch": 9}
    usual |= {"task": "t", "protocol": "linear", "flags": "", "deficit": ""}
    write_csv(Path("p.csv"), [usual | {"best": row["last"]} | row for row in rows])
    return "p.csv"


def lines(*arguments):
    return drawn(plot.main([*arguments, "--no-published"]))


def test_lr_has_the_knn_that_was_rewound_to_and_the_last_rank():
    log = [(e, "stable", {"knn": k, "effective_rank": 10 * e}) for e, k in ((2, 7), (4, 5))]
    log.append((3, "cooldown", {"knn": 9, "effective_rank": 99}))
    knn, rank = lines("lr", run("a", log, "--lr 0.1", lr=0.1), run("b", log[1:], lr=0.5)).values()
    assert knn == {"barlow": {0.1: 7}} and rank == {"barlow": {0.1: 40}}


def test_selection_has_each_monitor_against_its_peak_and_the_gain():
    log = [(1, "stable", {"knn": 2, "monitor_knn": 5}), (2, "stable", {"knn": 6, "monitor_knn": 3})]
    scores = table({"last": 30}, {"last": 32, "checkpoint": "a/final_monitor.pt"})
    monitors, gain = lines(
        "selection", run("a", log, n=64_000), run("b", log[:1], n=100_000), scores
    ).values()
    assert [monitors["knn"], monitors["monitor_knn"]] == [{1: 50, 2: 100}, {1: 100, 2: 80}]
    assert [*monitors["knn, its peak"], *monitors["monitor_knn, its peak"]] == [2, 1]
    assert gain == {"barlow": {8: 2}}
    shade = plot.main(["selection", "a"]).axes[0].patches[0]
    assert (shade.get_x(), shade.get_width()) == (1, 1)


def test_the_schedule_has_the_cooldown_as_a_branch():
    rows = (1, "warmup", 1), (2, "stable", 2), (4, "stable", 2), (3, "cooldown", 0.5)
    log = [(step, phase, {"lr": lr, "knn": 9}) for step, phase, lr in rows]
    expected = {"barlow": {1: 1, 2: 2, 4: 2}, "barlow, cooldown": {2: 2, 3: 0.5}}
    assert lines("schedule", run("a", log))["lr"] == expected
    assert len(lines("schedule", "a", run("b", log, seed=2))["lr"]) == 4


def test_overtraining_is_smoothed_and_stars_the_checkpoint_that_wsd_selects():
    knn = [3, 12, 3, 9, 9, 9, 3]
    log = [(e, "stable", {"knn": k, "effective_rank": e}) for e, k in enumerate(knn, 1)]
    left, right = lines("overtraining", run("a", log)).values()
    assert [*left["barlow, seed 1"].values()] == [3, 7.5, 6, 8, 7, 9, 7]
    assert left["barlow, seed 1, selected"] == {common.best_evaluation(knn) + 1: 9}
    assert right == {"effective rank of barlow, right axis": {e: e for e in range(1, 8)}}


def test_the_bottleneck_has_standard_errors_and_differences(capsys):
    found = {"": (50, 54), "--predictor-depth 1": (53, 55)}
    rows = ({"flags": f, "seed": s, "last": y} for f in found for s, y in enumerate(found[f]))
    _, differences = plot.main(["bottleneck", table(*rows)]).axes
    assert differences.lines[0].get_ydata().tolist() == [2]
    assert "52  (standard error: 50 to 54, 2 runs)  sd 2.8" in capsys.readouterr().out


def test_updates_have_the_runs_of_equal_epochs_as_levels():
    (panel,) = lines("updates", table({"last": 61}, {"last": 56, "flags": "--steps 9"})).values()
    assert panel == {"barlow, at equal epochs": {0: 61, 1: 61}, "barlow": {9: 56}}


def test_transfer_is_relative_to_the_final_checkpoint_and_lies_under_the_trace():
    folder = run("a", [(9, "cosine", {"loss": 1})])
    write_csv(
        Path("a/fisher.csv"), [{"epoch": e, "trace": t} for e, t in ((0, 99), (3, 4), (9, 2))]
    )
    early = {"checkpoint": "a/epoch_0003.pt", "epoch": 3}
    rows = (
        {"last": 50},
        early | {"last": 56},
        {"last": 9, "task": "u"},
        early | {"last": 7, "task": "u"},
    )
    left, right = lines("transfer", table(*rows), folder).values()
    assert left == {"t, linear": {3: 6, 9: 0}, "u, linear": {3: -2, 9: 0}}
    assert right == {"Fisher trace, right axis": {3: 4, 9: 2}}


def test_the_predictors_depth_is_an_axis_and_its_width_a_series():
    flags = "", "--predictor-depth 1", "--predictor-depth 1 --predictor-width 384"
    usual = {"method": "ijepa", "task": "cifar10", "protocol": "cifar10-ijepa"}
    scores = table(*(usual | {"flags": f, "last": i} for i, f in enumerate(flags)))
    (panel,) = drawn(plot.main(["predictor", scores])).values()
    assert panel["ijepa"] == {6: 0, 1: 1} and panel["ijepa --predictor-width 384"] == {1: 2}
    assert panel["published: ijepa --predictor-width 384"] == {1: 63.49, 6: 60.17}


def test_deficits_are_points_lost_against_the_clean_twin():
    noisy = [{"deficit": d, "checkpoint": f"{d}/final.pt"} for d in ("0:5", "9:5")]
    scores = table({"last": 50}, noisy[0] | {"last": 40}, noisy[1] | {"last": 48})
    assert lines("deficits", scores) == {"t, linear": {"barlow, 5 epochs of noise": {0: 10, 9: 2}}}
    assert drawn(plot.main(["deficits", scores]))["published: fMoW"]


def test_layers_and_distillation_tell_the_selected_checkpoint_from_the_final():
    early = {"checkpoint": "a/epoch_0003.pt", "epoch": 3}
    rows = [{"last": 1}, early | {"last": 2}]
    (panel,) = lines("layers", table(*(row | {"layer": 4} for row in rows))).values()
    assert panel == {"barlow, final": {4: 1}, "barlow, selected": {4: 2}}
    rows = [row | {"protocol": "finetune+lr=1"} for row in rows]
    rows += [
        {"last": 3, "protocol": "distill+lr=1"},
        {"last": 4, "protocol": "distill+lr=1+weight=0"},
    ]
    expected = {"final": 1, "selected": 2, "distilled": 3, "distilled\nweight=0": 4}
    assert lines("distillation", table(*rows)) == {"t, fine-tuned+lr=1": {"barlow": expected}}


def test_periods_has_a_row_for_each_claim():
    folder = run("a", [(9, "cosine", {"loss": 1})])
    write_csv(Path("a/fisher.csv"), [{"epoch": 3, "trace": 4}])
    noisy = {"last": 40, "deficit": "0:5", "checkpoint": "b/final.pt"}
    assert lines("periods", table({"last": 50}, noisy), folder) == {
        "1. Fisher trace: barlow": {"barlow": {3: 4}},
        "2. Deficit: t": {"barlow": {"0\ncosine": 10}},
        "3. Linear probe: t": {"barlow": {9: 50}},
    }
