"""Training the whole encoder on a labelled task, for probe.py's `finetune` and `distill`.

Both follow the critical-periods paper: fine-tuning its appendix A.2, and self-distillation its
Eq. 5 and appendix D. A teacher, the checkpoint where the period closed, holds the early layers:

    loss = cross-entropy + lambda * sum over early layers l of |f_l(student) - f_l(teacher)|^2

That sum grows with the tokens' length, which nothing bounds. `relative` is ours: it divides the sum
by the teacher's own sum of squares, so that lambda means the same for every encoder.
"""

import copy
import math
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from small_data_ssl import machine
from small_data_ssl.images.store import Images
from small_data_ssl.plumbing import progress
from small_data_ssl.scoring.classes import History


def distillation_loss(
    layers: list[Tensor], teacher: common.Encoder, images: Tensor, relative: bool = False
) -> Tensor:
    """Eq. 5's sum, for the mean image. `layers` are the student's outputs on the same images.

    f_l is a ViT's CLS token after each of its first three blocks, or a ResNet's first stage. The
    paper does not say how to read a stage; we take its mean over places, as for a ViT with no CLS.
    """

    def read(x: Tensor) -> Tensor:
        return (x[:, 0] if teacher.cls_token is not None else teacher.pooled(x)).float()

    with torch.no_grad():
        targets = list(islice(teacher.layers(images), 3 if isinstance(teacher, common.ViT) else 1))
    gaps = [read(ours) - read(theirs) for ours, theirs in zip(layers, targets, strict=False)]
    total = torch.stack(gaps).square().sum()
    if relative:
        return total / torch.stack([read(theirs) for theirs in targets]).square().sum()
    return total / len(images)


def optimizer(model: nn.Module, sgd: bool, lr: float) -> torch.optim.Optimizer:
    if sgd:
        return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    return torch.optim.AdamW(common.decay_groups(model, 0.05), lr)


def finetune(
    encoder: common.Encoder,
    train: Images,
    test: Images,
    *,
    epochs: int = 100,
    batch_size: int = 256,
    lr: float | None = None,
    augment: bool = True,
    teacher: common.Encoder | None = None,
    weight: float = 0.5,
    precision: str = "fp32",
    relative: bool = False,
) -> History:
    """Test accuracy after each epoch, of a copy of the encoder with a linear head."""
    torch.manual_seed(0)  # every encoder gets the same head, batches and views
    device = next(encoder.parameters()).device
    encoder = copy.deepcopy(encoder).requires_grad_().train()
    head = nn.Linear(encoder.width, int(max(train.labels.max(), test.labels.max())) + 1)
    nn.init.normal_(head.weight, std=0.01)
    nn.init.zeros_(head.bias)
    sgd = teacher is None and not isinstance(encoder, common.ViT)
    peak = lr if lr is not None else 1e-4 if teacher else 0.1 if sgd else 5e-4
    opt = optimizer(nn.ModuleList([encoder, head]).to(device), sgd, peak)
    scaler = torch.GradScaler(device.type, enabled=precision == "fp16")
    teacher = teacher and copy.deepcopy(teacher).to(device)  # on batch statistics, as the student
    train, test = train.to(device), test.to(device)
    steps, accuracies = math.ceil(len(train) / batch_size), History()
    for epoch in progress(range(epochs), "fine-tuning"):
        sums = torch.zeros(2, device=device)  # of Eq. 5's two terms
        # Batches of nearly equal size: one image left over would break BatchNorm.
        for step, rows in enumerate(torch.randperm(len(train)).tensor_split(steps)):
            for group in opt.param_groups:
                group["lr"] = common.cosine(peak, 0, (epoch + step / steps) / epochs)
            images = machine.send(train[rows].pixels, device) / 255
            if augment:  # the paper names none, so this is ours
                images = common.random_flip(common.random_crop(images, scale=(0.5, 1)))
            images, labels = common.normalize(images), machine.send(train.labels[rows], device)
            with machine.autocast(device, precision):
                if teacher is None:
                    loss = F.cross_entropy(head(encoder(images)), labels)
                else:
                    layers = list(encoder.layers(images))
                    loss = F.cross_entropy(head(encoder.pooled(encoder.norm(layers[-1]))), labels)
                    pull = weight * distillation_loss(layers, teacher, images, relative)
                    sums += torch.stack([loss, pull]).detach()
                    loss = loss + pull
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        if teacher is not None:
            accuracies.terms.append((sums / steps).tolist())
        with torch.no_grad():
            accuracies.record_scores(head(common.features(encoder, test, precision)), test.labels)
    return accuracies
