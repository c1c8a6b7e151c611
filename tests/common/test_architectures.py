"""The convolutional encoders, ViT-B/16, LayerScale, and which methods take which."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import METHODS, assert_identical, read_csv, save, scrambled, train

import common
import fisher
import probe
from small_data_ssl.cli import InputError

VIT_ONLY = {"extras.student", "mae", "ijepa", "extras.dinov2"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"arch": "base"}, {"model_name": "vit_base_patch16_224"}),
        (
            {"arch": "small", "patch_size": 16, "layer_scale": 0.3},
            {"model_name": "vit_small_patch16_224", "init_values": 1},
        ),
    ],
)
def test_the_papers_vits_are_timms(ours, theirs):
    theirs = pytest.importorskip("timm").create_model(**theirs, num_classes=0)
    ours, images = common.ViT(image_size=224, **ours), torch.randn(1, 3, 224, 224)
    scrambled(ours.blocks[3])
    theirs.load_state_dict(ours.state_dict(), strict=True)
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_resnet_is_refused_only_by_methods_that_need_patches(method):
    script = importlib.import_module(method)
    cfg = script.Config(arch="resnet50", image_size=32)
    with torch.device("meta"):
        if method in VIT_ONLY:
            with pytest.raises(
                InputError, match="^this method works on patches, so it needs a ViT"
            ):
                script.Model(cfg)
        else:
            assert sum(p.numel() for p in script.Model(cfg).parameters()) >= 23_508_032


def test_a_resnets_blocks_start_as_the_identity():
    x = torch.rand(2, 256, 4, 4)
    assert torch.equal(common.ResNet50(16).layer1[1](x), x)


def test_a_resnet_run_is_torchvisions_and_the_evaluators_read_it(data):
    flags = "--arch resnet50 --steps 1 --schedule cosine --eval-every 0 --save-every 0"
    run = train(data, flags=flags, method="extras.vicreg")
    final, theirs = torch.load(run / "final.pt"), torchvision.models.resnet50()
    theirs.fc, images = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    theirs.load_state_dict(final["encoder"], strict=True)
    torch.testing.assert_close(common.load_encoder(final).eval()(images), theirs.eval()(images))
    probe.main(["run/final.pt", "random", "--data", str(data), "--protocol", "knn"])
    assert [row["arch"] for row in read_csv("runs/probe.csv")] == ["resnet50"] * 2
    fisher.main(["run", "--batches", "2", "--estimator", "image"])
    assert float(read_csv("run/fisher_image.csv")[0]["share_block_4"]) > 0


def test_patch_size_and_layer_scale_survive_a_checkpoint(data):
    flags = "--patch-size 16 --layer-scale 0.1 --epochs 1 --min-cooldown-steps 0 --eval-every 0"
    encoder = common.load_encoder(
        torch.load(train(data, "run", flags, "extras.dinov2") / "final.pt")
    )
    assert encoder.grid == 2 and encoder.blocks[0].ls1.gamma[0].item() == pytest.approx(
        0.1, abs=0.01
    )


CONV = "--arch conv --image-size 16 --epochs 2 --min-cooldown-steps 1"


@pytest.mark.parametrize("method", METHODS)
def test_every_method_that_needs_no_patches_trains_a_convnet_with_muon(method, data):
    if method in VIT_ONLY:
        with pytest.raises(InputError, match="needs a ViT, not --arch conv"):
            train(data, flags=CONV, method=method)
        return
    run = train(data, flags=f"{CONV} --muon --schedule cosine --eval-every 0", method=method)
    before, after = (torch.load(run / name)["encoder"] for name in ("epoch_0000.pt", "final.pt"))
    assert not torch.equal(before["blocks.0.0.weight"], after["blocks.0.0.weight"])
    assert torch.equal(before["filters"], after["filters"])


@pytest.mark.parametrize("pool", ["pca", "mirror"])
def test_a_convnets_features_are_a_half_whitened_pca_of_its_own_training_images(pool):
    decomposition = pytest.importorskip("sklearn.decomposition")
    pixels = torch.randint(256, (120 if pool == "pca" else 240, 3, 16, 16), dtype=torch.uint8)
    net = common.ConvNet(16)
    fitted = net.fitted(pixels, torch.autocast("cpu", enabled=False))
    assert net.pool == "mean" and not net.axes.any()  # the one that trains is left alone
    fitted.pool = "grid"
    grids = torch.stack([common.features(fitted, pixels, mirror=x) for x in (False, True)])
    fitted.pool = pool
    ours, flipped = (common.features(fitted, pixels, mirror=x) for x in (False, True))
    assert torch.allclose(ours, flipped, atol=1e-5) == (pool == "mirror")
    ours = torch.cat([ours, flipped]) if pool == "pca" else ours
    pca = decomposition.PCA(192, svd_solver="full")
    theirs = pca.fit_transform((grids.flatten(0, 1) if pool == "pca" else grids.mean(0)).double())
    theirs /= pca.explained_variance_**0.25
    theirs *= 0.3 / theirs.std()
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=0.01)


@pytest.mark.parametrize("arch", common.CONVS)
def test_a_convnet_resumes_and_every_evaluator_reads_it(data, arch):
    conv = f"{CONV} --arch {arch}"
    unbroken = train(data, "unbroken", f"{conv} --epochs 3")
    train(data, "run", conv)
    run = train(data, "run", f"{conv} --epochs 3")
    assert_identical(*(torch.load(r / "final.pt")["encoder"] for r in (run, unbroken)))
    flags = ["--data", str(data), "--epochs", "1"]
    probe.main(["run/final.pt", "random", *flags, "--protocol", "cifar10-barlow", "finetune"])
    probe.main(["run/final.pt", "run/last.pt", *flags, "--pool", "grid"])
    probe.main(["run/final.pt", *flags, "--layers"])
    probe.main(["run/final.pt", *flags, "--protocol", "distill", "--teacher", "run/epoch_0002.pt"])
    pools = [row["pool"] for row in read_csv("runs/probe.csv")]
    assert pools == ["pca", "mean"] * 2 + ["grid"] * 2 + ["mean"] * 4
    for estimator in ("batch", "image"):
        fisher.main(["run", "--batches", "2", "--estimator", estimator, "--out", "trace.csv"])
        assert float(read_csv("trace.csv")[0]["share_block_3"]) > 0
    start = torch.load(train(data, "next", f"{conv} --init run/final.pt") / "epoch_0000.pt")
    name = "blocks.2.0.weight"
    assert torch.equal(start["encoder"][name], torch.load(run / "final.pt")["encoder"][name])


@pytest.mark.parametrize(
    ("pool", "width"),
    [("mean", 384), ("grid", 9 * (64 + 128 + 384)), ("pca", 192), ("mirror", 192)],
)
def test_the_wide_convnets_pca_is_no_wider(pool, width):
    net = common.ConvNet(16, pool, "conv-wide")
    assert net(torch.randn(2, 3, 16, 16)).shape[1] == net.width == width


def test_convs_default_feature_tells_left_from_right_and_a_stored_one_is_as_it_was():
    for i in range(80):
        pixels = np.random.RandomState(i).randint(60, size=(16, 16), dtype="u1")
        pixels[4 + i % 7 : 8 + i % 7, :6] += 150
        split, side = ("train", "test")[i < 30], ("left", "right")[i % 2]
        save(f"set/{split}/{side}/{i}.png", np.fliplr(pixels).copy() if i % 2 else pixels)
    run = train(Path("set"), flags=f"{CONV} --eval-every 0")
    saved = torch.load(run / "final.pt")
    del saved["always_mirrors"]
    for part, prefix in ((saved["encoder"], ""), (saved["model"], "encoder.")):
        part[f"{prefix}axes"] = part.pop(f"{prefix}mirror_axes")
    torch.save(saved, "stored.pt")
    probe.main("run/final.pt stored.pt --data set".split())
    probe.main("run/final.pt --data set --pool mirror".split())
    default, stored, mirror = (float(row["last"]) for row in read_csv("runs/probe.csv"))
    assert default == 100 and stored == mirror < 80
