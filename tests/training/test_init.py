"""--init: from our checkpoints and from timm's models."""

import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import METHODS, assert_identical, part, read_csv, save, train
from torchvision.models import resnet50

import common
import probe
from small_data_ssl import pretrained
from small_data_ssl.cli import InputError

ONE_STEP = "--steps 1 --schedule cosine --eval-every 0"
TINY = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.mark.parametrize("method", METHODS)
def test_every_encoder_and_teacher_starts_from_the_checkpoint(data, finished, method):
    source = finished("barlow") / "final.pt"
    start = torch.load(
        train(data, flags=f"{ONE_STEP} --init {source}", method=method) / "epoch_0000.pt"
    )
    given = torch.load(source)["encoder"]
    if method == "ijepa":
        given["pos_embed"] = given["pos_embed"][:, 1:]
        del given["cls_token"]
    prefixes = [name.removesuffix("pos_embed") for name in start["model"] if "pos_embed" in name]
    assert len(prefixes) == (2 if method.endswith(("dino", "dinov2", "moco", "ijepa")) else 1)
    for prefix in prefixes:
        assert_identical(part(start["model"], prefix), given)


def test_positions_are_resampled_and_a_missing_cls_token_is_said(finished, capsys):
    source, vit = finished("ijepa") / "final.pt", common.ViT("micro", 64)
    pretrained.start([vit], str(source))
    before = torch.load(source)["encoder"]["pos_embed"][0]
    after = vit.pos_embed[0, 1:].view(4, 2, 4, 2, 64).mean(dim=(1, 3)).view(16, 64)
    assert (after - before).abs().mean() < 0.03 and "no CLS token" in capsys.readouterr().err


def test_weights_that_do_not_fit_are_refused_with_flags_that_do(data, hub):
    with pytest.raises(InputError, match="needs --arch tiny --patch-size 16 --image-size 32$"):
        train(data, flags=f"--init {TINY}")
    assert not list(Path("run").glob("*.pt"))
    for name in ("test_resnet.r160_in1k", "test_vit.r160_in1k"):
        with pytest.raises(InputError, match="fits no --arch"):
            train(data, flags=f"--init timm:{name}")


@pytest.mark.parametrize(
    "options", [{}, {"init_values": 0.5, "no_embed_class": True}, {"reg_tokens": 2}]
)
def test_a_timm_vit_gives_the_same_features_under_our_normalisation(hub, monkeypatch, options):
    theirs = hub.create_model(TINY[5:], img_size=32, num_classes=0, **options).eval()
    images, ours = torch.rand(2, 3, 32, 32), common.ViT("tiny", 32, patch_size=16)
    expected = theirs((images - 0.5) / 0.5)
    monkeypatch.setattr(pretrained, "timm_model", lambda _: theirs)
    if "reg_tokens" in options:
        with pytest.raises(InputError, match="fits no --arch.* reg_token"):
            pretrained.start([ours], TINY)
    else:
        pretrained.start([ours], TINY)
        torch.testing.assert_close(ours(common.normalize(images)), expected, atol=1e-4, rtol=0)


def test_such_a_run_resumes_and_is_probed_without_its_source(data, finished):
    shutil.copy(finished("mae") / "final.pt", "start.pt")
    flags = "--init start.pt --min-cooldown-steps 1 --epochs"
    train(data, flags=f"{flags} 1")
    Path("start.pt").unlink()
    assert torch.load(train(data, flags=f"{flags} 2") / "stable.pt")["epoch"] == 2
    probe.main(["run/final.pt", "--data", str(data), "--protocol", "knn"])


def test_without_timm_or_a_network_one_line_says_which(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route\nand a long story")

    timm = pytest.importorskip("timm")
    with pytest.raises(InputError, match="cannot load timm:no_such_model"):
        pretrained.timm_model("timm:no_such_model")
    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match="downloads it: no route$"):
        pretrained.timm_model(TINY)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        pretrained.timm_model(TINY)


def test_a_plain_file_of_timm_named_weights_starts_a_run_and_is_probed(data, hub):
    theirs = hub.models.VisionTransformer(32, 8, embed_dim=64, depth=4, num_heads=2)
    torch.save(theirs.state_dict(), "backbone.pth")
    start = train(data, flags=f"{ONE_STEP} --init backbone.pth") / "epoch_0000.pt"
    images = torch.randn(2, 3, 32, 32)
    expected = theirs.forward_features(images)[:, 0]
    torch.testing.assert_close(common.load_encoder(start)(images), expected, atol=1e-4, rtol=0)
    probe.main(["backbone.pth", str(start), "--data", str(data), "--protocol", "knn"])
    assert len({row["last"] for row in read_csv("runs/probe.csv")}) == 1


@pytest.mark.parametrize("form", ["mae", "teacher", "dinov2", "safetensors"])
def test_released_weights_load_as_a_plain_file_does(form):
    vit, path = (
        common.ViT("micro", 32).eval(),
        "w.safetensors" if form == "safetensors" else "w.pth",
    )
    weights = vit.state_dict()
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(weights, path)
    else:
        inner = {f"backbone.{name}": x for name, x in weights.items()}
        student = {name: 2 * x for name, x in inner.items()}
        stored = {
            "mae": {"model": weights | {"decoder_pos_embed": torch.ones(1)}},
            "teacher": {"student": student, "teacher": inner, "args": Namespace(lr=1)},
            "dinov2": weights | {"mask_token": torch.zeros(1, 64)},
        }
        torch.save(stored[form], path)
    pretrained.start([started := common.ViT("micro", 32)], path)
    for encoder in (started, common.load_encoder(pretrained.load(path))):
        assert_identical(encoder.state_dict(), weights)


def test_a_resnet_50s_weights_load_without_their_classifier():
    theirs, images = resnet50().eval(), torch.randn(1, 3, 32, 32)
    torch.save(theirs.state_dict(), "w.pth")
    theirs.fc = torch.nn.Identity()
    torch.testing.assert_close(
        common.load_encoder(pretrained.load("w.pth"))(images), theirs(images)
    )


def test_the_heads_of_a_plain_vit_s_are_not_guessed():
    save("set/a.png", np.random.RandomState(0).randint(256, size=(16, 16, 3), dtype="u1"))
    torch.save(common.ViT("small", 16).state_dict(), "w.pth")
    flags = "--data set --export x.npz --precision fp32".split()
    with pytest.raises(InputError, match="--arch small.*timm:NAME"):
        probe.main(["w.pth", *flags])
    probe.main(["w.pth", *flags, "--arch", "small"])
    assert np.load("x.npz")["features"].shape == (1, 384)
