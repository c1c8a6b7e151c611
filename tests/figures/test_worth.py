"""A run on the Barlow thesis' curve of kNN against images."""

import json
from pathlib import Path

import pytest
from helpers import drawn

import plot
from small_data_ssl.figures import worth
from small_data_ssl.plumbing import write_csv


@pytest.mark.parametrize(
    ("knn", "images"), [(9.9, None), (10, 1000), (11.25, 2000), (17.5, 16_000), (18, None)]
)
def test_a_knn_is_worth_the_images_between_two_published_peaks(knn, images):
    assert worth.barlow_images(knn) == pytest.approx(images)


def test_close_readings_are_smoothed_as_in_the_thesis_and_distant_ones_are_not():
    assert worth.peak([(0, 2), (4, 9), (8, 12), (12, 9), (16, 3)]) == 10
    assert worth.peak([(0, 2), (16, 9), (32, 12), (48, 9)]) == 12


def test_the_figure_keeps_the_peak_apart_from_the_cooldown():
    rows = [(0, "warmup", 2), (20, "stable", 11.25), (40, "stable", 11), (25, "cooldown", 12.5)]
    log = [{"step": e, "epoch": e, "phase": phase, "knn": knn} for e, phase, knn in rows]
    write_csv(Path("run/log.csv"), log)
    about = {"method": "mae", "flags": "", "config": {"n": 1000, "seed": 1}}
    Path("run/run.json").write_text(json.dumps(about))
    knn, images = drawn(plot.main(["peaks", "run"])).values()
    assert knn["mae"] == {1000: 11.25} and knn["published: barlow"][4000] == 12.5
    assert images == {"mae": {1000: 2000}, "mae after its cooldown": {1000: 4000}}
