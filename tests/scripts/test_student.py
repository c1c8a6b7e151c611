"""The ViT that learns from a frozen teacher."""

import shutil

import pytest
import torch
from helpers import assert_identical, part, read_csv, toy_teacher, train
from torchvision.transforms.functional import resize

import common
import fisher
from extras import student
from small_data_ssl.cli import InputError

CONV = "--arch conv --image-size 16 --epochs 1 --schedule cosine --eval-every 0"


def test_the_loss_is_its_formula():
    feature, target, tokens = torch.randn(3, 5), torch.randn(3, 5), torch.randn(3, 16, 5)
    maps = torch.rand(3, 5, 3, 3)
    at_patches = resize(maps, [4, 4], antialias=False)
    at_patches -= at_patches.mean(dim=(0, 2, 3), keepdim=True)
    at_patches /= at_patches.std()
    errors = [tokens[:, 4 * y + x] - at_patches[:, :, y, x] for y in range(4) for x in range(4)]
    expected = (feature - target / 0.3).square().mean() + torch.stack(errors).square().mean()
    torch.testing.assert_close(student.student_loss(feature, target, tokens, maps), expected)


def test_the_teacher_stays_as_it_was(finished, data):
    model = torch.load(finished("extras.student") / "final.pt")["model"]
    assert_identical(part(model, "teacher."), torch.load(toy_teacher(data))["encoder"])


def test_the_teachers_weights_and_images_are_part_of_the_run(data):
    teacher = train(data, "teacher", f"{CONV} --n 40", "extras.frugal") / "final.pt"
    flags = f"--teacher {teacher} --epochs 1 --schedule cosine --eval-every 0"
    run = train(data, flags=flags, method="extras.student")
    assert_identical(*(torch.load(path)["seen"] for path in (run / "final.pt", teacher)))
    shutil.copy(teacher.with_name("epoch_0000.pt"), teacher)
    with pytest.raises(InputError, match="--teacher.*--restart"):
        train(data, flags=flags, method="extras.student")


def test_a_wide_teacher_needs_no_flag_and_fisher_needs_no_teacher(data):
    teacher = train(data, "teacher", f"{CONV} --arch conv-wide", "extras.frugal") / "final.pt"
    flags = f"--teacher {teacher} --epochs 1 --schedule cosine --eval-every 0"
    run = train(data, flags=flags, method="extras.student")
    model = torch.load(run / "final.pt")["model"]
    assert_identical(part(model, "teacher."), torch.load(teacher)["encoder"])
    teacher.unlink()
    fisher.main([str(run), "--batches", "2", "--out", "trace.csv"])
    assert float(read_csv("trace.csv")[0]["share_block_3"]) > 0


def test_a_vit_is_no_teacher(data, finished):
    with pytest.raises(InputError, match="--arch conv"):
        train(data, flags=f"--teacher {finished('barlow') / 'final.pt'}", method="extras.student")


def test_its_weights_load_into_timm(finished):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 4, "num_heads": 2}
    theirs = timm.models.VisionTransformer(**sizes, num_classes=0, global_pool="avg", fc_norm=False)
    theirs.load_state_dict(torch.load(path := finished("extras.student") / "final.pt")["encoder"])
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(common.load_encoder(path)(images), theirs(images), atol=1e-4, rtol=0)
