"""What users have stored still opens, and what they install is whole.

format1.zip is a folder of images and an unfinished run on them, as format 1 wrote it. So that it
compresses, each tensor repeats its first 37 values. Never regenerate it; add one for a new format.
"""

import ast
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, read_csv

import barlow
import checkpoints
import common
import fisher
import plot
import probe

FLAGS = (
    "--data images --arch micro --image-size 8 --projector-width 8 --batch-size 4 --epochs 4"
    " --warmup-steps 2 --min-cooldown-steps 2 --eval-every 1 --save-every 2 --out run"
)


@pytest.fixture
def stored():
    shutil.unpack_archive(ROOT / "tests/format1.zip")
    return Path("run")


def test_a_format_1_checkpoint_gives_the_features_it_gave(stored):
    encoder = common.load_encoder(checkpoints.load(stored / "epoch_0002.pt"))
    feature = encoder(torch.linspace(-2, 2, 192).view(1, 3, 8, 8))[0, :4]
    assert feature.tolist() == pytest.approx([1.199, -1.2911, 0.5709, -0.1309], abs=1e-3)  # by timm


def test_a_format_1_run_resumes_and_every_evaluator_reads_it(stored, capsys):
    before, scored = read_csv(stored / "log.csv"), read_csv("scores.csv")
    barlow.main(common.parse(barlow.Config, FLAGS.split()))
    assert "resuming from step 4" in capsys.readouterr().err
    assert read_csv(stored / "log.csv")[:3] == before
    probe.main("run/final.pt --data images --out scores.csv".split())
    assert read_csv("scores.csv")[0].items() >= scored[0].items()
    fisher.main(["run", "--batches", "2"])
    assert [row["epoch"] for row in read_csv("run/fisher.csv")] == ["0", "2", "4"]
    assert len(plot.main(["fisher", "run", "scores.csv", "--no-published"]).axes) == 2


def test_the_wheel_has_every_module_that_its_scripts_import():
    listed = re.search(r"py-modules = (\[.*?\])", (ROOT / "pyproject.toml").read_text(), re.S)
    shipped = set(ast.literal_eval(listed[1]))
    assert shipped >= {"barlow", "dino", "ijepa", "mae", "moco", "probe", "fisher", "plot"}
    for module in shipped:
        text = (ROOT / f"{module}.py").read_text("utf-8")
        imported = set(re.findall(r"^ *(?:from|import) (\w+)", text, re.M))
        assert {name for name in imported if (ROOT / f"{name}.py").exists()} <= shipped, module
        assert ("matplotlib" in imported) == (module == "plot")
        assert not imported & {"timm", "lightly", "transformers"}
