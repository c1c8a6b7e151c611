"""What a checkpoint sees and does, as rows of images."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from small_data_ssl.figures.charts import as_typed, new_figure
from small_data_ssl.images.store import Images
from small_data_ssl.plumbing import InputError
from small_data_ssl.scoring import methods
from small_data_ssl.training import augment, checkpoints

SHOWN = 8  # images across


@dataclass
class Subject:
    method: str
    model: Any
    encoder: common.Encoder  # the evaluated one
    images: Images  # that the run trained on

    @property
    def first(self) -> Tensor:
        return self.images[torch.arange(min(SHOWN, len(self.images)))].pixels / 255

    def vit(self, why: str) -> common.ViT:
        if not isinstance(self.encoder, common.ViT):
            raise InputError(f"{why} needs a ViT, and this encoder is a {self.encoder.arch}")
        return self.encoder


Picture = tuple[str, dict[str, Tensor]]  # a caption, and each row's name and images (B, 3, S, S)


def denormalize(images: Tensor) -> Tensor:
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in (augment.MEAN, augment.STD))
    return (images * std + mean).clamp(0, 1)


def spread(values: Tensor, size: int) -> Tensor:
    """One value for each patch, (B, N) -> one for each pixel, (B, 1, S, S)."""
    grid = round(values.shape[1] ** 0.5)
    return F.interpolate(values.float().view(-1, 1, grid, grid), size)


def views(subject: Subject) -> Picture:
    """Whatever Model.views returns: views, indices of patches, or booleans for masked patches."""
    images = subject.first
    count, size, rows = len(images), images.shape[-1], {"image": images}
    seen: list[Tensor] = []
    masks: list[Tensor] = []
    for x in subject.model.views(images):
        if x.is_floating_point():
            seen += denormalize(x).view(-1, count, *x.shape[-3:]).unbind()
        elif x.dtype == torch.bool:
            masks += (~x).view(-1, count, x.shape[-1]).unbind()
        else:
            patches = torch.zeros(count, subject.vit("a mask").grid ** 2)
            masks += [patches.scatter(1, i, 1) for i in x.view(count, -1, x.shape[-1]).unbind(1)]
    rows |= {f"view {i}": view for i, view in enumerate(seen, start=1)}
    for i, mask in enumerate(masks):
        name = (
            "student sees" if len(seen) > 1 else "to predict" if i else "encoder sees"
        ) + " " * i
        rows[name] = torch.where(spread(mask, size) > 0, seen[i if len(seen) > 1 else 0], 0.5)
    return f"{subject.method}: what one step makes of an image", rows


def reconstructions(subject: Subject) -> Picture:
    model = subject.model
    if not hasattr(model, "decoder"):
        raise InputError(f"reconstructions are MAE's, and {subject.method} has no decoder")
    view, visible, hidden = model.views(subject.first)
    size, p, caption = view.shape[-1], model.encoder.patch_size, "MAE's reconstructions"
    painted = model.decoder(model.encoder.tokens(view, keep=visible), visible, hidden)
    patches = common.patchify(view, p)
    if model.cfg.normalize_targets:
        variance, mean = torch.var_mean(common.take(patches, hidden), dim=2, keepdim=True)
        painted = painted * (variance + 1e-6).sqrt() + mean
        caption += ". Each patch's mean and spread come from the original, not from the model"

    def with_hidden(values: Tensor) -> Tensor:
        mixed = patches.scatter(1, hidden[..., None].expand_as(values), values)
        return denormalize(F.fold(mixed.mT, size, p, stride=p))

    rows = {"view": denormalize(view), "encoder sees": with_hidden(torch.zeros_like(painted))}
    return caption, rows | {"painted in": with_hidden(painted)}


def attention_weights(vit: common.ViT, images: Tensor) -> Tensor:
    """(B, heads, N): where the last block's CLS token looks, or with no CLS its average patch."""
    *_, x, _ = vit.sequence(vit.patch_embed(images)), *vit.layers(images)
    block: Any = vit.blocks[-1]
    q, k, _ = block.attn.qkv(block.norm1(x)).unflatten(2, (3, vit.heads, -1)).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=3)[..., vit.prefix :]
    return weights[:, :, 0] if vit.prefix else weights.mean(dim=2)


def attention(subject: Subject) -> Picture:
    images, vit = subject.first, subject.vit("an attention map")
    rows = {"image": images}
    for head, weights in enumerate(attention_weights(vit, common.normalize(images)).unbind(1), 1):
        light = spread(weights / weights.amax(dim=1, keepdim=True), images.shape[-1])
        rows[f"head {head}"] = light * (0.25 + 0.75 * images)
    looker = "the CLS token" if vit.prefix else "the average patch"
    return f"{subject.method}: bright is where {looker} looks in the last block", rows


def neighbours(subject: Subject) -> Picture:
    images = subject.images[torch.arange(min(5000, len(subject.images)))]
    x = common.features(subject.encoder, images)
    x = x - x.mean(dim=0)
    distances = torch.cdist(x[:SHOWN], x).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(4, len(x) - 1), largest=False).indices
    rows = {f"neighbour {i}": images[n].pixels / 255 for i, n in enumerate(nearest.T, start=1)}
    caption = f"{subject.method}: nearest in feature space, among {len(x)} training images"
    return caption, {"image": subject.first} | rows


def correlation(subject: Subject) -> Picture:
    """One row that holds the matrix, (D, D), on a batch of training images."""
    model = subject.model
    script = sys.modules[type(model).__module__]
    if not hasattr(script, "cross_correlation"):
        raise InputError(f"the correlation matrix is Barlow's, and {subject.method} has none")
    batch = subject.images[torch.arange(min(model.cfg.batch_size, len(subject.images)))]
    z = [model.projector(model.encoder(view)) for view in model.views(batch.pixels / 255)]
    c = script.cross_correlation(*z)
    caption = f"C, the first {min(64, len(c))} of {len(c)} features. Mean diagonal: "
    return f"{caption}{c.diagonal().mean():.2f}", {"matrix": c[:64, :64]}


PICTURES: dict[str, Callable[[Subject], Picture]] = {
    picture.__name__: picture
    for picture in (views, reconstructions, attention, neighbours, correlation)
}


def draw(args: argparse.Namespace) -> Any:
    if len(args.inputs) > 1:
        raise InputError(f"{args.figure} takes one checkpoint")
    saved = checkpoints.load(args.inputs[0])
    model, cfg = methods.rebuild(saved, args.script)
    images = methods.training_images(saved, cfg, args.data, args.cache)
    subject = Subject(saved["method"], model, common.load_encoder(saved), images)
    torch.manual_seed(args.seed)
    with torch.no_grad():
        caption, rows = PICTURES[args.figure](subject)
    if "matrix" in rows:
        figure = new_figure(5.6, 4.8)
        axes = figure.add_subplot(xlabel="feature of view 2", ylabel="feature of view 1")
        figure.colorbar(axes.imshow(rows["matrix"].numpy(), cmap="RdBu_r", vmin=-1, vmax=1))
    else:
        figure = new_figure(8.5, 0.95 * len(rows) + 0.5)
        for i, (name, row) in enumerate(rows.items(), start=1):
            axes = figure.add_subplot(len(rows), 1, i, xticks=[], yticks=[], frame_on=False)
            strip = F.pad(row, (0, row.shape[-1] // 16), value=1)
            axes.imshow(strip.permute(2, 0, 3, 1).flatten(1, 2).numpy(), interpolation="nearest")
            axes.set_ylabel(name.strip(), rotation=0, ha="right", va="center", fontsize=9)
    as_typed(figure.suptitle(caption, fontsize=10))
    return figure
