"""A run that frugal's released script began goes on, by the same command, as it would have."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, assert_same_run, drawn, run_script, toy_flags, train

import common
import plot
from extras import frugal
from small_data_ssl.scoring import methods
from small_data_ssl.training import checkpoints

TODAY = ROOT / "extras/frugal.py"


@pytest.fixture
def released():
    shutil.unpack_archive(ROOT / "tests/released_scripts.zip", "released")
    return Path("released/frugal.py")


def stop(script, flags, step):
    log = common.Run.log

    def log_or_stop(run, **values):
        if run.state.step == step:
            raise KeyboardInterrupt
        log(run, **values)

    with mock.patch.object(common.Run, "log", log_or_stop), pytest.raises(SystemExit):
        run_script(script, flags)


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize("flags", ["", "--crops 4 --no-whiten", "--crops 7 --sincos"])
def test_it_resumes_twice_into_the_unbroken_run(released, data, out, flags, monkeypatch, capsys):
    monkeypatch.setattr(common, "SAVING_SHARE", torch.inf)
    run_script(released, toy_flags("extras.frugal", data, "unbroken", flags))
    command = toy_flags("extras.frugal", data, out, flags)
    stop(released, command, 3)
    stop(TODAY, command, 7)
    run_script(TODAY, command)
    said = capsys.readouterr().err
    assert "keeps the defaults it began with" in said and "resuming from step 6" in said
    (folder,) = [Path(out)] if out else Path("runs").iterdir()
    assert_same_run(folder, Path("unbroken"))
    assert torch.load(folder / "final.pt")["pool"] == "cls"


def test_a_program_resumes_it_too_and_its_config_is_left_alone(released, data, capsys):
    stop(released, command := toy_flags("extras.frugal", data, "run"), 3)
    cfg = frugal.Config(**vars(common.parse(frugal.Config, command)))
    frugal.main(cfg)
    assert "resuming" in capsys.readouterr().err and cfg.pool == "mean"
    assert torch.load("run/final.pt")["config"]["crops"] == 7


@pytest.mark.parametrize(
    ("flags", "cause"), [("--crops 4", "--crops 7, not 4"), ("--pool mean", "--pool cls, not mean")]
)
def test_asking_for_todays_value_in_its_folder_is_refused(released, data, flags, cause):
    stop(released, toy_flags("extras.frugal", data, "run"), 3)
    with pytest.raises(common.InputError, match=cause):
        train(data, "run", flags, "extras.frugal")


def test_another_command_does_not_take_it_over(released, data):
    stop(released, toy_flags("extras.frugal", data, None, "--crops 4"), 3)
    (old,) = Path("runs").iterdir()
    train(data, None, method="extras.frugal")
    (new,) = set(Path("runs").iterdir()) - {old}
    assert torch.load(new / "final.pt")["pool"] == "mean" and not (old / "final.pt").exists()


def test_the_evaluators_rebuild_its_model_and_keep_it_apart(released, data, finished):
    run_script(released, toy_flags("extras.frugal", data, "run", "--seed 1"))
    saved = checkpoints.load("run/final.pt")
    losses = []
    for script in (released, TODAY):
        model, _ = methods.rebuild(saved, script)
        torch.manual_seed(0)
        losses.append(model(*model.views(torch.rand(4, 3, 32, 32))))
    assert losses[0] == losses[1]
    lines = drawn(plot.main(["log", "run", str(finished("extras.frugal"))]))["loss"]
    assert set(lines) == {"frugal", "frugal (former defaults)"}
