"""ResNet-50, ViT-B/16, LayerScale, and which methods take which."""

import importlib

import pytest
import torch
import torchvision
from helpers import METHODS, read_csv, scrambled, train

import common
import fisher
import probe
from small_data_ssl.cli import InputError

VIT_ONLY = {"mae", "ijepa", "extras.dinov2", "extras.frugal"}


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
            assert sum(p.numel() for p in script.Model(cfg).parameters()) > 23_508_032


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
