"""Draw a figure from probe tables and run folders, or a picture from a checkpoint.

    python plot.py curves runs/curves/probe.csv --out curves.png
    python plot.py log runs/barlow_n4000_seed43
    python plot.py views runs/barlow_n4000_seed43/final.pt

A line is the mean over seeds, and its band runs from the lowest seed to the highest. Hollow
diamonds and dotted levels are the papers' published values. A table of the same is printed.
A probe's score is that of its last epoch, but for its best beside a paper's, which is a best too.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import common
from small_data_ssl import augment, cli, run_folder, scripts
from small_data_ssl.cli import InputError, flag, note, positional
from small_data_ssl.disk import atomic
from small_data_ssl.figures import charts
from small_data_ssl.figures.curves import FIGURES
from small_data_ssl.figures.results import Results
from small_data_ssl.figures.verdict import verdict
from small_data_ssl.images.store import Images

SHOWN = 8  # images across a picture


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


PICTURES = {f.__name__: f for f in (views, reconstructions, attention, neighbours, correlation)}


@dataclass
class Config:
    figure: str = positional("what to draw", choices=(*FIGURES, "confusions", *PICTURES))
    inputs: tuple[Path, ...] = positional("probe tables and run folders, or a checkpoint")
    out: Path | None = flag(None, "a .png, .pdf or .svg file (default: runs/FIGURE.png)")
    score: str | None = flag(None, "which epoch of a probe to show", choices=("best", "last"))
    published: bool = flag(True, "mark the papers' values")
    seed: int = flag(0, "fixes a picture's views", least=0, most=2**32 - 1)
    script: Path | None = flag(None, "the method's script, if not ours or in the working folder")
    data: str | None = flag(None, "where the checkpoint's images are now, if they have moved")
    cache: str | None = flag(None, "where decoded images go (default: the run's)")


def picture(cfg: Config) -> Any:
    if len(cfg.inputs) > 1:
        raise InputError(f"{cfg.figure} takes one checkpoint")
    saved = run_folder.load(cfg.inputs[0])
    model, _ = scripts.rebuild(saved, cfg.script)
    images = common.training_images(saved, cfg.data, cfg.cache)
    subject = Subject(saved["method"], model, common.load_encoder(saved), images)
    torch.manual_seed(cfg.seed)
    with torch.no_grad():
        return charts.draw_picture(*PICTURES[cfg.figure](subject))


def chart(cfg: Config) -> Any:
    results = Results([*cfg.inputs], cfg.score or "last")
    if cfg.figure == "confusions":
        return charts.draw_confusions(results.rows + results.baselines)
    if not (points := list(FIGURES[cfg.figure](results))):
        raise InputError(f"these inputs hold nothing that the figure '{cfg.figure}' shows")
    if cfg.published:
        marked = {mark.panel for mark in charts.published_points(cfg.figure, points)}
        results.score = cfg.score or "best"
        pairs = zip(points, FIGURES[cfg.figure](results), strict=True)
        points = [best if last.panel in marked else last for last, best in pairs]
        points += charts.published_points(cfg.figure, points)
    panels = charts.group(points)
    if cfg.figure == "verdict":
        print(verdict(results))
    else:
        charts.print_table(panels)
    return charts.draw(panels)


def main(argv: list[str] | None = None) -> Any:
    cfg = cli.parse(Config, argv, __doc__)
    out = cfg.out or Path("runs", f"{cfg.figure}.png")
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, which {out} does not")
    figure = picture(cfg) if cfg.figure in PICTURES else chart(cfg)
    with atomic(out) as partial:
        figure.savefig(partial, format=out.suffix[1:].lower(), dpi=110)
    note(f"written to {out}")
    return figure


if __name__ == "__main__":
    common.launch(main)
