"""A run's folder after things have happened to it, and a run that is made from Python."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, read_csv, save, toy_flags, train

import barlow
import common
from small_data_ssl.cli import InputError

SHORT = "--epochs 1 --min-cooldown-steps 1"


def test_other_validation_images_are_refused(data):
    images = Path(shutil.copytree(data, "set"))
    train(images, flags=SHORT)
    save("set/val/class0/0.png")
    with pytest.raises(InputError, match="other validation images"):
        train(images, flags=f"{SHORT} --epochs 2")


@pytest.mark.parametrize(
    "harm",
    [
        lambda: os.truncate("run/last.pt", 99),
        lambda: os.remove("run/last.pt"),
        lambda: os.remove("run/final.pt"),
    ],
)
def test_a_lost_checkpoint_gets_advice_that_works(data, finished, harm):
    shutil.copytree(finished("barlow"), "run")
    harm()
    with pytest.raises(InputError, match="copy stable.pt .*to last.pt"):
        train(data)
    shutil.copy("run/stable.pt", "run/last.pt")
    again, before = (torch.load(run / "final.pt") for run in (train(data), finished("barlow")))
    assert_identical(again["encoder"], before["encoder"])


def test_a_run_writes_nothing_beside_its_folder_and_warns_of_few_queries(data, capsys):
    train(data, "parent/run", SHORT)
    assert os.listdir("parent") == ["run"] and "only 20 queries" in capsys.readouterr().err


def test_a_small_second_monitor_asks_no_more_neighbours_than_a_class_has(data):
    for i in range(12):
        save(f"few/{i % 2}/{i}.png", 250 * (i % 2) + i // 3)
    assert (
        read_csv(train(data, flags=f"{SHORT} --monitor few") / "log.csv")[0]["monitor_knn"]
        == "100.0"
    )


def test_features_refuse_images_that_are_not_bytes():
    with pytest.raises(InputError, match="takes uint8"):
        common.features(common.ViT("micro", 8), torch.rand(1, 3, 8, 8))


def test_a_copy_of_a_compiled_model_uses_its_own_weights(data):
    cfg = common.parse(barlow.Config, toy_flags("barlow", data, None, "--compile on"))
    model = barlow.Model(cfg)
    common.Run(
        cfg, model, torch.optim.SGD(model.parameters(), 0), model.encoder, script="barlow.py"
    )
    twin = copy.deepcopy(model)
    twin(*twin.views(torch.rand(4, 3, 32, 32))).backward()
    assert twin.encoder.pos_embed.grad is not None and model.encoder.pos_embed.grad is None
