"""What holds for every method script. helpers.METHODS finds them."""

import ast
import importlib
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    METHODS,
    ROOT,
    assert_identical,
    assert_same_run,
    read_csv,
    train,
    train_until_killed,
)

import common
import probe

pytestmark = pytest.mark.parametrize("method", METHODS)


def stem(method):
    return method.rpartition(".")[2]


@pytest.mark.parametrize("when", ["warmup", "stable", "save", "cooldown"])
def test_a_killed_run_ends_like_an_unbroken_one(method, when, data, finished, processes, capsys):
    unbroken, out = finished(method), Path("run").resolve()
    child = processes.Process(target=train_until_killed, args=(data, out, method, when))
    child.start()
    child.join()
    assert child.exitcode == 9 and not (out / "final.pt").exists()
    assert any(out.glob("*.partial")) == (when == "save")
    step = torch.load(out / "last.pt")["step"]
    if when == "save":  # best.pt is written just before last.pt, and then counts instead
        step = max(step, torch.load(out / "best.pt")["step"])
    train(data, out, method=method)
    assert step > 0 and f"resuming from step {step}" in capsys.readouterr().err
    assert_same_run(out, unbroken)


def test_files_keep_the_contract(method, finished):
    run = finished(method)
    snapshots = sorted(path.name for path in run.glob("epoch_*"))
    assert snapshots == ["epoch_0000.pt", "epoch_0002.pt", "epoch_0004.pt"]
    final, log = torch.load(run / "final.pt"), read_csv(run / "log.csv")
    assert (final["format"], final["method"], final["config"]["n"]) == (1, stem(method), 16)
    assert (final["step"], final["epoch"]) == (int(log[-1]["step"]), int(log[-1]["epoch"]))
    assert ",".join(log[0]).startswith("step,epoch,phase,lr,loss,knn,effective_rank,seconds")
    assert [(row["step"], row["phase"]) for row in log[:6:2]] == [
        ("0", "warmup"),
        ("4", "warmup"),
        ("8", "stable"),
    ]
    assert log[0]["loss"] == "" and all(float(row["grad_norm"]) > 0 for row in log[1:])


def test_encoder_loads_into_timm(method, finished):
    timm = pytest.importorskip("timm.models.vision_transformer")
    final = torch.load(finished(method) / "final.pt")
    theirs = timm.VisionTransformer(
        **{"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 4, "num_heads": 2},
        **{"num_classes": 0, "fc_norm": False, "class_token": "cls_token" in final["encoder"]},
        global_pool={"cls": "token", "mean": "avg"}[final["pool"]],
    )
    theirs.load_state_dict(final["encoder"], strict=True)
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(
        common.load_encoder(final)(images), theirs(images), atol=1e-4, rtol=0
    )


def test_probe_reads_the_checkpoint(method, data, finished):
    path = finished(method) / "final.pt"
    probe.main([str(path), "--data", str(data), "--out", "scores.csv"])
    (row,) = read_csv("scores.csv")
    assert (row["method"], row["n"], row["pool"]) == (stem(method), "16", torch.load(path)["pool"])


def test_monitoring_does_not_disturb_training(method, data, finished):
    quiet = train(data, flags="--eval-every 0", method=method)
    assert_identical(*(torch.load(run / "stable.pt")["model"] for run in (quiet, finished(method))))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trains_in_half_precision(method, precision, data, finished):
    flags = f"--precision {precision} --epochs 1 --eval-every 0 --min-cooldown-steps 0"
    half, full = train(data, flags=flags, method=method), finished(method)
    ours, usual = (read_csv(run / "log.csv")[1] for run in (half, full))
    assert (ours["loss"], ours["grad_norm"]) != (usual["loss"], usual["grad_norm"])
    assert float(ours["loss"]) == pytest.approx(float(usual["loss"]), rel=0.1)


def test_a_step_stays_on_its_device_and_never_reads_a_value(method):
    """A meta tensor has no values and mixes with no CPU tensor, so either mistake raises."""
    script = importlib.import_module(method)
    model = script.Model(script.Config(arch="micro")).to("meta")
    views = model.views(torch.empty(4, 3, 64, 64, device="meta"))
    with mock.patch.object(torch, "autocast"):  # which does not know the meta device
        model(*views).backward()
    assert all(view.is_meta for view in views)


def test_imports_only_common(method):
    tree = ast.parse((ROOT / f"{method.replace('.', '/')}.py").read_text("utf-8"))
    names = {a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names}
    names |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"common", "torch"}


def test_the_loss_is_a_pure_function_and_reaches_every_trained_weight(method):
    script = importlib.import_module(method)
    model = script.Model(script.Config(arch="micro", image_size=32))
    before = {name: x.clone() for name, x in model.state_dict().items()}
    model(*model.views(torch.rand(4, 3, 32, 32))).backward()
    for name, x in model.state_dict().items():
        if not any(word in name for word in ("running_", "num_batches")):  # BatchNorm's own
            assert torch.equal(x, before[name]), name
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == parameter.requires_grad, name
        assert "teacher" not in name or parameter.grad is None, name


def test_help_describes_every_flag_and_the_scripts_own_first(method, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    config = importlib.import_module(method).Config
    with pytest.raises(SystemExit):
        common.parse(config, ["--help"])
    said = " ".join(capsys.readouterr().out.split())
    places = {name: said.index(f"--{name.replace('_', '-')}") for name in vars(config())}
    shared = vars(common.Config())
    assert max(places[name] for name in places if name not in shared) < said.index("--n N")
    assert all(field.metadata["help"] in said for field in fields(config) if field.metadata)
    assert f"(default: {config().batch_size})" in said
