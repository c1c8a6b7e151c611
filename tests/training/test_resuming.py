"""A run's folder after things have happened to it, and a run that is made from Python."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_identical, read_csv, save, toy_flags, train

import barlow
import common
from small_data_ssl.plumbing import InputError, launch

SHORT = "--epochs 1 --min-cooldown-steps 1"


def test_other_validation_images_are_refused(data):
    images = Path(shutil.copytree(data, "set"))
    train(images, flags=SHORT)
    save("set/val/class0/0.png")
    with pytest.raises(InputError, match="other validation images"):
        train(images, flags=f"{SHORT} --epochs 2")


def test_a_released_run_whose_images_were_misread_says_why():
    shutil.unpack_archive(ROOT / "tests/format1.zip")
    saved = torch.load("run/last.pt")
    torch.save(saved | {"fingerprint": 0}, "run/last.pt")
    with pytest.raises(InputError, match="other images.* read some folders wrongly"):
        barlow.main(barlow.Config(**saved["config"] | {"data": "images", "out": "run"}))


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


def test_a_run_inside_its_own_data_is_warned_of(data, capsys):
    train(Path(shutil.copytree(data, "set")), "set/runs/a", SHORT)
    assert "lies inside --data" in capsys.readouterr().err


def test_a_small_second_monitor_asks_no_more_neighbours_than_a_class_has(data):
    for i in range(12):
        save(f"few/{i % 2}/{i}.png", 250 * (i % 2) + i // 3)
    assert (
        read_csv(train(data, flags=f"{SHORT} --monitor few") / "log.csv")[0]["monitor_knn"]
        == "100.0"
    )


@pytest.mark.slow
def test_compiling_without_a_compiler_ends_in_one_line(data):
    command = [
        sys.executable,
        ROOT / "barlow.py",
        *toy_flags("barlow", data, "run", "--compile on"),
    ]
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": os.getcwd()}
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "Traceback" not in said and said.strip().endswith("use --compile off")


def test_other_errors_are_not_taken_for_a_missing_compiler():
    with pytest.raises(RuntimeError, match="size"):
        launch(lambda: torch.ones(2) + torch.ones(3))


def test_features_refuse_images_that_are_not_bytes():
    with pytest.raises(InputError, match="takes uint8"):
        common.features(common.ViT("micro", 8), torch.rand(1, 3, 8, 8))


MINE = """
import sys, torch, barlow, common
class Mine(barlow.Model):
    def forward(self, *views):
        return super().forward(*views)
model = Mine(cfg := common.parse(barlow.Config, FLAGS))
run = common.Run(cfg, model, torch.optim.SGD(model.parameters(), 0), model.encoder)
"""


@pytest.mark.parametrize(("file", "name"), [("mine.py", "mine"), ("<string>", "Mine")])
def test_a_method_is_named_for_the_file_of_its_class_or_else_for_the_class(data, file, name):
    exec(compile(MINE, file, "exec"), found := {"FLAGS": toy_flags("barlow", data, None)})
    assert found["run"].method == name and found["run"].folder.name.startswith(f"{name}_n16")


def test_a_copy_of_a_compiled_model_uses_its_own_weights(data):
    cfg = common.parse(barlow.Config, toy_flags("barlow", data, None, "--compile on"))
    model = barlow.Model(cfg)
    common.Run(cfg, model, torch.optim.SGD(model.parameters(), 0), model.encoder)
    twin = copy.deepcopy(model)
    twin(*twin.views(torch.rand(4, 3, 32, 32))).backward()
    assert twin.encoder.pos_embed.grad is not None and model.encoder.pos_embed.grad is None
