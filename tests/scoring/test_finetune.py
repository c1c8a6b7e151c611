"""Fine-tuning, self-distillation and layer-wise probes."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_loss, for_probe, read_csv, scrambled, write_vtab

import common
import probe
from small_data_ssl.cli import InputError
from small_data_ssl.networks import ResNet50


def outputs_of(modules, encoder, images):
    seen = []
    hooks = [m.register_forward_hook(lambda _, __, y: seen.append(y)) for m in modules]
    encoder(images)
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("cls_token", [True, False])
@pytest.mark.parametrize(("arch", "held"), [("tiny", 3), ("micro", 1)])
def test_the_distillation_term_is_equation_5(cls_token, arch, held):
    student, teacher = (scrambled(common.ViT(arch, 16, "mean", cls_token=cls_token)) for _ in "st")
    images, expected = torch.randn(3, 3, 16, 16), 0
    pairs = zip(
        *(outputs_of(list(e.blocks)[:held], e, images) for e in (student, teacher)), strict=True
    )
    for ours, theirs in pairs:
        for gap in ours - theirs.detach():
            expected += (gap[0] if cls_token else gap.mean(dim=0)).norm() ** 2 / 3
    loss = probe.distillation_loss(list(student.layers(images)), probe.Teacher(teacher, 1), images)
    assert_same_loss(loss, expected, list(student.blocks[held - 1].parameters()))


def test_the_relative_term_is_a_share_of_the_teachers_length():
    teacher, images = scrambled(common.ViT("micro", 16)), torch.randn(3, 3, 16, 16)
    half_again = [1.5 * x for x in teacher.layers(images)]
    loss = probe.distillation_loss(half_again, probe.Teacher(teacher, 1, relative=True), images)
    assert loss.item() == pytest.approx(0.25)


def test_the_two_terms_are_in_the_table(data, finished):
    """At a rate of 0 nothing moves: four classes cost log 4, and the term follows its weight."""
    final, early = (str(finished("barlow") / name) for name in ("final.pt", "epoch_0000.pt"))
    flags = f"--data {data} --protocol distill --teacher {early} --epochs 2 --lr 0 --no-augment"
    for more in ("", "--distill-weight 2", "--distill-relative"):
        probe.main([final, *flags.split(), *more.split()])
    usual, heavy, relative = read_csv("runs/probe.csv")
    assert float(usual["cross_entropy_first"]) == pytest.approx(math.log(4), abs=0.05)
    pull = float(usual["distillation_first"])
    assert pull > 0 and float(heavy["distillation_last"]) == pytest.approx(4 * pull, rel=2e-3)
    assert (
        relative["protocol"].endswith("+relative") and float(relative["distillation_last"]) < pull
    )


@pytest.mark.parametrize("arch", ["micro", "resnet50"])
def test_it_is_zero_for_a_twin_and_reaches_no_later_layer(arch):
    student, teacher = (common.encoder(common.Config(arch=arch, image_size=16)) for _ in "st")
    images = torch.randn(3, 3, 16, 16)
    layers = list(student.layers(images))
    assert probe.distillation_loss(layers, probe.Teacher(student), images) == 0
    probe.distillation_loss(layers, probe.Teacher(teacher), images).backward()
    later = ("blocks.1", "blocks.2", "blocks.3", "norm", "layer2", "layer3", "layer4")
    for name, parameter in student.named_parameters():
        assert (parameter.grad is None) == name.startswith(later), name
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.fixture
def task():
    return next(for_probe(str(write_vtab(Path("bundle"), ["cifar"])), 8, "cache"))[1:]


@pytest.mark.parametrize(
    ("arch", "distill", "kind", "lr", "decay"),
    [
        ("micro", False, torch.optim.AdamW, 5e-4, 0.05),
        ("resnet50", False, torch.optim.SGD, 0.1, 1e-4),
        ("resnet50", True, torch.optim.AdamW, 1e-4, 0.05),
    ],
)
def test_the_optimisers_are_the_papers(task, monkeypatch, arch, distill, kind, lr, decay):
    steps = []
    monkeypatch.setattr(
        torch.GradScaler, "step", lambda _, o: steps.append(dict(o.param_groups[0], kind=type(o)))
    )
    encoder = common.encoder(common.Config(arch=arch, image_size=8))
    teacher = probe.Teacher(encoder) if distill else None
    probe.finetune(encoder, *task, 3, probe.Protocol(epochs=1, batch_size=5), teacher)
    wave = [lr * (1 + math.cos(math.pi * i / 3)) / 2 for i in range(3)]
    assert [step["lr"] for step in steps] == pytest.approx(wave)
    assert (steps[0]["kind"], steps[0]["weight_decay"]) == (kind, decay)


def test_every_weight_of_a_copy_trains_and_a_teacher_pulls_the_early_ones(task, monkeypatch):
    tuned, features = [], common.features
    monkeypatch.setattr(common, "features", lambda e, *a: tuned.append(e) or features(e, *a))
    start, teacher = common.ViT("micro", 8, sincos=True), common.ViT("micro", 8)
    before, gaps = {name: x.clone() for name, x in start.state_dict().items()}, []
    images = common.normalize(task[0].pixels / 255)
    for weight in (0, 0.5):
        pull, how = probe.Teacher(teacher, weight), probe.Protocol(epochs=25, lr=3e-3)
        predictions, _ = probe.finetune(start, *task, 3, how, pull)
        assert (predictions[-1] == task[1].labels).sum() == 4  # all that two classes allow
        layers = list(tuned[-1].layers(images))
        gaps.append(probe.distillation_loss(layers, probe.Teacher(teacher), images))
    assert gaps[1] < gaps[0] / 5
    assert_identical(start.state_dict(), before)
    assert not any(
        torch.equal(x, before[name])
        for name, x in tuned[0].state_dict().items()
        if "qkv" not in name
    )


def test_probe_distils_from_the_checkpoint_that_fisher_selected(data, finished):
    run = shutil.copytree(finished("barlow"), Path("run"))
    flags = f"--data {data} --epochs 1 --protocol finetune distill".split()
    with pytest.raises(InputError, match="selected no checkpoint in run"):
        probe.main(["run/final.pt", *flags])
    probe.main(["run/selected.txt", *flags, "--if-selected"])
    assert not Path("runs").exists()
    with pytest.raises(InputError, match="not of the same architecture"):
        probe.main(["run/final.pt", *flags, "--teacher", str(finished("ijepa") / "final.pt")])
    (run / "selected.txt").write_text("epoch_0002.pt")
    probe.main(["run/selected.txt", *flags])
    rows = [
        (r["epoch"], r["protocol"], Path(r["teacher"]).name) for r in read_csv("runs/probe.csv")
    ]
    assert rows == [("2", "finetune+epochs=1", ""), ("2", "distill+epochs=1", "epoch_0002.pt")]


def test_each_layer_is_the_encoder_cut_off_there():
    encoder, images = scrambled(common.ViT("micro", 16)), torch.randn(2, 3, 16, 16)
    layers = probe.Layers(encoder)(images)
    for depth in (4, 3, 2, 1):
        torch.testing.assert_close(layers[:, depth - 1], encoder(images))
        del encoder.blocks[-1]
    resnet = ResNet50(16)
    stages = probe.Layers(resnet)(images)
    torch.testing.assert_close(stages[:, 3], resnet(images))
    first = outputs_of([resnet.layer1], resnet, images)[0]
    torch.testing.assert_close(stages[:, 0, :256], first.mean(dim=(2, 3)))


def test_the_last_layers_row_is_the_plain_probe(data, finished):
    flags = [str(finished("ijepa") / "final.pt"), "--data", str(data)]
    probe.main([*flags, "--layers"])
    probe.main(flags)
    rows = read_csv("runs/probe.csv")
    assert [row["layer"] for row in rows] == ["1", "2", "3", "4", ""]
    assert rows[3] | {"layer": ""} == rows[4]
