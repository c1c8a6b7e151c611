"""The sentences that `own` ends with, from made-up tables."""

from pathlib import Path

import numpy as np
import pytest

import plot
from small_data_ssl import scores
from small_data_ssl.figures.results import Results
from small_data_ssl.own import verdict
from small_data_ssl.tables import write_csv

DIFFICULTY = np.random.RandomState(0).rand(1000)


def row(name, n, right, related=1, **more):
    """`right` is (draws, test images)."""
    count = right.shape[1]
    usual = {"checkpoint": f"{name}{n}/final.pt" if n else name, "method": name, "n": n, "seed": 1}
    usual |= {"task": "t", "data": "my set", "protocol": "logistic+shots=10+draws=5+bands=3,2,1"}
    usual |= dict.fromkeys(("best", "last", "balanced"), 100 * right.mean())
    usual |= {"shots": 10, "spread": 1, "test_images": count, "epoch": 9}
    return usual | scores.by_part(right, np.ones(count), np.arange(count) // related) | more


def easiest(share):
    return np.tile(share > DIFFICULTY, (5, 1))


def said(capsys, *rows):
    write_csv(Path("p.csv"), list(rows))
    plot.main(["verdict", "p.csv"])
    return capsys.readouterr().out


def test_it_names_the_best_encoder_and_a_command_for_it(capsys):
    text = said(capsys, row("timm:x", 0, easiest(0.9)), row("frugal", 400, easiest(0.7)))
    assert "Use timm:x" in text and "points above frugal, 400" in text
    assert "probe.py timm:x --data 'my set' --bands 3,2,1 --predict" in text


@pytest.mark.parametrize(
    ("flags", "full", "rising", "images", "training"),
    [
        ("--steps 9", 0.62, 0, True, False),  # within each score's own noise, but beyond the paired
        ("--steps 9", 0.602, 0, False, False),
        ("--steps 9", 0.602, 1, False, True),
        ("--steps 9", 0.8, 1, True, False),
        ("--epochs 9", 0.8, 0, False, False),
    ],
)
def test_more_images_only_from_equal_updates(capsys, flags, full, rising, images, training):
    few = row("frugal", 100, easiest(0.6), flags=flags)
    text = said(capsys, few, row("frugal", 400, easiest(full), flags=flags, rising=rising))
    assert ("More images would help" in text, "likelier cure" in text) == (images, training)


def test_a_gap_within_the_seeds_range_is_no_finding(capsys):
    shares = {(100, 1): 0.6, (100, 2): 0.6, (400, 1): 0.6, (400, 2): 0.7}
    rows = [
        row("f", n, easiest(x), seed=seed, flags="--steps 9") for (n, seed), x in shares.items()
    ]
    assert "More images would help" not in said(capsys, *rows)


@pytest.mark.parametrize("count", [2, 5, 20])
def test_the_margin_is_students(count):
    stats, x = pytest.importorskip("scipy.stats"), np.random.RandomState(0).randn(count)
    low, high = stats.ttest_1samp(x, 0).confidence_interval()
    assert verdict.margin(x) == pytest.approx((high - low) / 2, rel=0.03)


@pytest.mark.parametrize("count", [9, 300])
def test_equal_encoders_are_rarely_told_apart(count):
    rng, mistakes = np.random.RandomState(0), 0
    for _ in range(100):
        rights = np.tile(rng.rand(2, 1, count) < 0.7, (1, 5, 1))
        write_csv(Path("p.csv"), [row("a", 8, rights[0]), row("b", 8, rights[1])])
        results = Results([Path("p.csv")], "last")
        gap, margin = verdict.lead(*verdict.entries(results, results.rows)[10].values())
        mistakes += abs(gap) > margin
    assert mistakes <= 9


def test_rows_of_an_earlier_release_get_the_wider_unpaired_margin(capsys):
    old = {"by_fold": "", "by_draw": "", "flags": "--steps 9"}
    for full, helps in ((0.62, False), (0.7, True)):
        rows = row("f", 100, easiest(0.6), **old), row("f", 400, easiest(full), **old)
        assert ("More images would help" in said(capsys, *rows)) == helps


def test_a_gap_on_three_patients_is_no_finding_however_many_scans_they_have(capsys):
    right = np.ones((5, 300)), np.tile(np.arange(300) >= 100, (5, 1))
    for related, is_level in ((100, True), (1, False)):
        rows = row("a", 8, right[0], related), row("b", 8, right[1], related)
        assert ("level with" in said(capsys, *rows)) == is_level


@pytest.mark.parametrize(
    ("score", "constant", "crossed", "families", "is_trusted"),
    [
        (0.8, 50, 83, 300, True),
        (0.33, 60, 35, 300, False),
        (0.51, 50, 50, 300, False),  # within its noise of the constant guess
        (0.6, 30, 90, 300, False),
        (0.95, 30, 60, 300, False),
        (0.6, 30, 80, 6, True),  # six patients cannot show that the two scores differ
    ],
)
def test_it_recommends_only_from_a_test_set_that_it_trusts(
    capsys, score, constant, crossed, families, is_trusted
):
    found = {"constant_guess": constant, "cross_validated": crossed, "cross_families": families}
    found |= {"leaks": 0, "label_conflicts": 0, "test_lacks": "[]", "flags": "--steps 9"}
    text = said(capsys, *(row("f", n, easiest(score), rising=1, **found) for n in (100, 400)))
    assert {"Use " in text, "More training" in text, "--predict" in text} == {is_trusted}
    assert ("prepare.py 'my set' --bands 3,2,1 --table" in text) != is_trusted


def test_nine_right_of_nine_is_not_certain(capsys):
    assert "100.0 +- 20.0" in said(capsys, row("a", 8, np.ones((5, 9))))


@pytest.mark.parametrize("other", [{"test": "b"}, {"protocol": "logistic+shots=10+label-column=b"}])
def test_other_test_images_or_labels_get_a_verdict_of_their_own(capsys, other):
    text = said(capsys, row("a", 8, easiest(1), test="a"), row("a", 8, easiest(0.5), **other))
    assert text.count("Use a, 8 images") == 2 and "scores 100.0%" in text


def test_a_runs_start_from_other_weights_is_not_called_untrained(capsys):
    start = {"checkpoint": "a8/epoch_0000.pt", "epoch": 0}
    rows = (row("a", 8, easiest(0.5), flags="--init x.pt", **more) for more in ({}, start))
    assert "untrained" not in (text := said(capsys, *rows)) and "starting weights" in text
