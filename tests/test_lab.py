"""The course's notebook, its checked exercises, the shipped encoders, and use from Python."""

import json
import sys
import types
from pathlib import Path

import check
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_identical, read_csv, run_script, toy_flags, train

import barlow
import common
import ijepa
import plot
from small_data_ssl import data as datasets, scores
from small_data_ssl.cli import InputError


def z(x, dim):
    return (x - x.mean(dim, keepdim=True)) / (x.var(dim, keepdim=True, correction=0) + 1e-6).sqrt()


# As a student might write them. `dim` and `stop` are there to be got wrong.


def barlow_twins(a, b, weight, dim=0, stop=None):
    c, eye = torch.einsum("bi,bj->ij", z(a, dim), z(b, dim)) / len(a), torch.eye(a.shape[1])
    return ((c - eye) ** 2 * torch.where(eye > 0, 1, weight)).sum()


def moco(q, k, tau, dim=1, stop=torch.detach):
    e = (F.cosine_similarity(q[:, None], stop(k), dim=2) / tau).exp()
    return 2 * tau * -(e.diagonal() / e.sum(dim)).log().mean()


def dino(s, t, centre, tau_s, tau_t, dim=1, stop=torch.detach):
    q, p = ((stop(t) - centre) / tau_t).softmax(dim), (s / tau_s).softmax(dim)
    return -(q * p.log()).sum() / len(s)


def mae(predictions, patches, hidden, dim=2, stop=None):
    return (((predictions - z(patches, dim)) ** 2).mean(2) * hidden).sum() / hidden.sum()


def jepa(predictions, teacher, targets, dim=2, stop=torch.detach):
    d = (predictions - z(stop(teacher), dim))[targets].abs()
    return torch.where(d < 1, d**2 / 2, d - 0.5).mean()


STUDENTS = {"barlow": barlow_twins, "moco": moco, "dino": dino, "mae": mae, "ijepa": jepa}


@pytest.mark.parametrize("method", check.EXERCISES)
def test_a_check_passes_the_right_loss_and_names_each_mistake(method):
    loss, exercise = STUDENTS[method], check.EXERCISES[method]
    assert check.fault(method, loss) is None is check.fault(method, exercise.right[0])
    other = {"barlow": 1, "moco": 0, "dino": 0}.get(method, 1)
    assert "wrong dimension" in check.fault(method, lambda *x: loss(*x, dim=other))
    assert "wrong sign" in check.fault(method, lambda *x: -loss(*x))
    assert "2 times" in check.fault(method, lambda *x: 2 * loss(*x))
    assert "one number" in check.fault(method, lambda *x: loss(*x).expand(3))
    assert "gradient" in check.fault(method, lambda a, *x: loss(a.detach(), *x))
    if method in ("moco", "dino", "ijepa"):
        assert "missing stop-gradient" in check.fault(method, lambda *x: loss(*x, stop=torch.clone))
    assert [check.fault(method, wrong) for wrong in exercise.mistakes.values()] == [
        *exercise.mistakes
    ]


def test_a_check_tells_lambda_from_its_complement_and_survives_any_answer():
    assert "1 - lambda" in check.fault("barlow", lambda a, b, w: barlow_twins(a, b, 1 - w))
    norm = torch.nn.BatchNorm1d(6, affine=False)
    assert check.fault("barlow", lambda a, b, w: barlow_twins(norm(a), norm(b), w)) is None
    assert check.fault("barlow", lambda *x: barlow_twins(*x).double()) is None
    assert ".item()" in check.fault("barlow", lambda *x: barlow_twins(*x).item())
    assert "cannot be multiplied" in check.fault("barlow", lambda a, b, w: a @ b)
    assert "NoneType" in check.fault("barlow", lambda *x: None)


def test_ijepas_exercise_is_the_scripts_loss():
    model = ijepa.Model(ijepa.Config(arch="micro", image_size=32, patch_size=4, targets=1))
    view, contexts, _ = model.views(torch.rand(2, 3, 32, 32))
    targets = torch.arange(64).expand(2, 1, 64)
    predictions = model.predictor(
        model.encoder.tokens(view, contexts[:, 0]), contexts[:, 0], targets
    )
    ours = check.ijepa_by(predictions[:, 0], model.teacher.tokens(view), torch.ones(2, 64).bool())
    assert ours.item() == pytest.approx(model(view, contexts, targets).item(), rel=1e-4)


def test_the_check_from_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit, match="not written yet"):
        run_script(check.__file__, ["mae"])
    Path("mine.py").write_text("from test_lab import mae")
    with pytest.raises(SystemExit, match="False"):
        run_script(check.__file__, ["mae", "mine.py"])


def test_the_notebook_has_no_outputs_and_runs_once_its_loss_is_written(
    monkeypatch, capsys, tmp_path
):
    cells = json.loads((ROOT / "docs/course/lab.ipynb").read_text("utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    for name, value in {"DATA": "shapes", "STEPS": 4, "OUT": tmp_path / "lab"}.items():
        monkeypatch.setenv(f"LAB_{name}", str(value))
    monkeypatch.setattr(datasets, "SHAPES", {"train": 2000, "val": 40, "test": 40})
    find, cache = datasets.tasks, tmp_path / "cache"
    monkeypatch.setattr(datasets, "tasks", lambda s, how: find(s, how._replace(cache=cache)))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(ROOT / "docs/course")
    names = {"__name__": "__main__"}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        if "my_loss" in names:
            names["my_loss"] = barlow_twins
    assert "barlow: not yet" in capsys.readouterr().out
    assert names["collapsed"].log[-1]["loss"] < names["healthy"].log[-1]["loss"]
    assert len(read_csv(tmp_path / "lab/probe.csv")) == 5


@pytest.mark.parametrize("method", "barlow moco dino mae ijepa frugal".split())
def test_a_shipped_encoder_is_small_and_is_the_one_that_was_scored(method, data):
    path = ROOT / f"results/laptop/weights/{method}.pt"
    assert path.stat().st_size < 2.1e6
    rows = read_csv(ROOT / "results/laptop/probe.csv")
    weights = f"x{scores.checksum(common.load_encoder(path))}"
    assert {(r["method"], r["n"]) for r in rows if r["weights"] == weights} == {(method, "16000")}
    assert plot.main(["views", str(path), "--data", str(data)]).axes  # its script still fits it


def test_the_shipped_vit_is_the_one_that_was_scored_and_loads_into_timm():
    encoder = common.load_encoder(path := ROOT / "results/sprint/student.pt")
    rows = read_csv(path.with_name("tasks.csv"))
    assert {r["n"] for r in rows if r["weights"] == f"x{scores.checksum(encoder)}"} == {"16000"}
    shape = {"img_size": 64, "patch_size": 8, "global_pool": "avg", "fc_norm": False}
    theirs = pytest.importorskip("timm").create_model(
        "vit_tiny_patch16_224", num_classes=0, **shape
    )
    theirs.load_state_dict(torch.load(path)["encoder"])
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(encoder(images), theirs(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("flags", ["", "--schedule cosine --patience 1"])
def test_main_gives_back_the_final_weights_and_the_log(data, flags):
    for _ in ("trains", "has finished"):
        trained = barlow.main(common.parse(barlow.Config, toy_flags("barlow", data, "run", flags)))
        final = torch.load(trained.folder / "final.pt")
        assert_identical(trained.model.state_dict(), final["model"])
        assert_identical(trained.encoder.state_dict(), final["encoder"])
        assert [row["knn"] for row in trained.log] == [
            float(r["knn"]) for r in read_csv("run/log.csv")
        ]


def test_a_script_pasted_into_a_cell_runs(data, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", cell := types.ModuleType("__main__"))
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr(sys, "argv", ["launcher.py", "-f", "kernel.json"])
    exec((ROOT / "moco.py").read_text("utf-8"), vars(cell))
    assert "main(Config(" in capsys.readouterr().err
    trained = cell.main(cell.Config(**cell.SMALL_RECIPE, data=str(data), steps=2))
    assert trained.log[-1]["step"] == 2 and trained.folder.name.startswith("notebook_")


def test_tensorboard_has_the_logs_columns_once_even_after_resuming(data, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(data, flags="--epochs 2")
    train(data, flags="--epochs 3 --tensorboard")
    board = events.EventAccumulator("run/tensorboard").Reload()
    log = [row for row in read_csv("run/log.csv") if row["loss"]]
    points = board.Scalars("loss") + board.Scalars("cooldown/loss")
    assert [point.step for point in points] == [int(row["step"]) for row in log]
    assert [p.value for p in points] == pytest.approx([float(row["loss"]) for row in log])
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        train(data, "other", "--tensorboard")


def test_a_scripts_help_opens_with_an_example(capsys):
    with pytest.raises(SystemExit):
        common.parse(barlow.Config, ["--help"])
    assert "python barlow.py --n 4000" in capsys.readouterr().out.partition("flags:")[0]
