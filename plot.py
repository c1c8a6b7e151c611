"""Draw a figure from probe tables and run folders, or a picture from a checkpoint.

    python plot.py curves results/laptop/probe.csv --series moco:MoCo mae:MAE --out curves.pdf
    python plot.py log runs/barlow_n4000_seed43
    python plot.py checkpoints results/h100/*_seed* results/h100/*/probe_cifar.csv
    python plot.py neighbours results/laptop/weights/moco.pt --data my_photos
    python plot.py views dino.py --data photo.jpg

A line is the mean over seeds, and its band runs from the lowest seed to the highest. Hollow
diamonds and dotted levels are the papers' published values. The same numbers are printed as a
table. A probe's score is taken at its last epoch. Beside published values it is taken at its best
epoch, because the papers report that.
"""

import sys
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

import common
from small_data_ssl import augment, baselines, cli, networks, pretrained, scripts
from small_data_ssl.cli import InputError, flag, note, positional
from small_data_ssl.disk import atomic
from small_data_ssl.figures import charts, curves, selection, thesis
from small_data_ssl.figures.results import Point, Results
from small_data_ssl.images import Images, Reading
from small_data_ssl.own import outputs, sources
from small_data_ssl.own.verdict import verdict
from small_data_ssl.pretrained import TIMM

SHOWN = 8  # images across a picture


@dataclass
class Subject:
    method: str
    model: Any  # the script's, for the pictures that need more than the encoder
    encoder: Any  # the evaluated one
    images: Images  # the queries come first
    queries: int = SHOWN

    @property
    def first(self) -> Images:
        return self.images[torch.arange(min(self.queries, len(self.images)))]

    def for_encoder(self, images: Images) -> Images:
        is_timm = isinstance(encoder := self.encoder, baselines.Pretrained)
        return images.reread(encoder.transform, encoder.image_size) if is_timm else images

    def untrained(self) -> Any:
        if isinstance(encoder := self.encoder, baselines.Pretrained):
            return baselines.Pretrained(self.method, trained=False)
        shape = common.Config(arch=encoder.arch, image_size=encoder.image_size)
        shape.patch_size = vars(encoder).get("patch_size")
        twin = common.encoder(shape, pool=encoder.pool, cls_token=encoder.cls_token is not None)
        if isinstance(twin, common.ConvNet):
            return networks.fitted(twin, self.images, "fp32")
        return twin


class Picture(NamedTuple):
    caption: str
    rows: dict[str, Tensor]  # images (B, 3, S, S), or maps (B, 1, S, S)
    names: dict[str, list[str]] = {}  # of some rows' images


def sharp(images: Images) -> Tensor:
    """The images read again at 128 pixels for display, since an encoder may get far fewer."""
    return images.reread(lambda image: pil_to_tensor(image.resize((128, 128))), 128).pixels / 255


def denormalize(images: Tensor) -> Tensor:
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in (augment.MEAN, augment.STD))
    return (images * std + mean).clamp(0, 1)


def spread(values: Tensor, size: int) -> Tensor:
    """One value for each patch, (B, N) -> one for each pixel, (B, 1, S, S)."""
    grid = round(values.shape[1] ** 0.5)
    return F.interpolate(values.float().view(-1, 1, grid, grid), size)


def views(subject: Subject) -> Picture:
    """the views and masks of a training step; a script may stand in for the checkpoint"""
    images = subject.first.pixels / 255
    count, size, rows = len(images), images.shape[-1], {"image": images}
    seen: list[Tensor] = []
    masks: list[Tensor] = []
    for x in subject.model.views(images):
        if x.is_floating_point():
            seen += denormalize(x).view(-1, count, *x.shape[-3:]).unbind()
        elif x.dtype == torch.bool:
            masks += (~x).view(-1, count, x.shape[-1]).unbind()
        else:
            patches = torch.zeros(count, subject.encoder.grid**2)
            masks += [patches.scatter(1, i, 1) for i in x.view(count, -1, x.shape[-1]).unbind(1)]
    rows |= {f"view {i}": view for i, view in enumerate(seen, start=1)}
    for i, mask in enumerate(masks):
        name = "student sees" if len(seen) > 1 else "to predict" if i else "encoder sees"
        view = seen[i if len(seen) > 1 else 0]
        rows[name + " " * i] = torch.where(spread(mask, size) > 0, view, 0.5)  # a name may repeat
    return Picture(f"{subject.method}: each column is one random draw of the views", rows)


def reconstructions(subject: Subject) -> Picture:
    """MAE's predictions for the hidden patches, beside the patches' true means"""
    model = subject.model
    if not hasattr(model, "decoder"):
        raise InputError(f"reconstructions are MAE's, and {subject.method} has no decoder")
    view, visible, hidden = model.views(subject.first.pixels / 255)
    size, p, caption = view.shape[-1], model.encoder.patch_size, "MAE's reconstructions"
    painted = model.decoder(model.encoder.tokens(view, keep=visible), visible, hidden)
    patches = common.patchify(view, p)
    variance, mean = torch.var_mean(common.take(patches, hidden), dim=2, keepdim=True)
    if model.cfg.normalize_targets:
        painted = painted * (variance + 1e-6).sqrt() + mean
        caption += ". Each patch's mean and spread come from the original, not from the model"

    def with_hidden(values: Tensor) -> Tensor:
        mixed = patches.scatter(1, hidden[..., None].expand_as(values), values)
        return denormalize(F.fold(mixed.mT, size, p, stride=p))

    rows = {"view": denormalize(view), "encoder sees": with_hidden(torch.zeros_like(painted))}
    rows["patch means alone"] = with_hidden(mean.expand_as(painted))  # no model is needed for it
    return Picture(caption, rows | {"painted in": with_hidden(painted)})


def attention_weights(encoder: Any, images: Tensor) -> Tensor:
    """(B, heads, N): where the last block's CLS token looks, or with no CLS its average patch."""
    if isinstance(encoder, common.ViT):
        *_, x, _ = encoder.sequence(encoder.patch_embed(images)), *encoder.layers(images)
        block: Any = encoder.blocks[-1]
        qkv, prefix = block.attn.qkv(block.norm1(x)), encoder.prefix
        q, k, _ = qkv.unflatten(2, (3, encoder.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=3)
    elif hasattr(getattr(encoder, "model", None), "num_prefix_tokens"):  # one of timm's
        seen, last, prefix = [], encoder.model.blocks[-1].attn, encoder.model.num_prefix_tokens
        last.fused_attn = False  # which would never form the weights
        with last.attn_drop.register_forward_hook(lambda _, __, x: seen.append(x)):
            encoder(images)
        weights = seen[0]
    else:
        raise InputError(f"an attention map needs a ViT, and this encoder is a {encoder.arch}")
    return weights[:, :, 0, prefix:] if prefix else weights.mean(dim=2)


def attention(subject: Subject) -> Picture:
    """where each head of a ViT's last block looks"""
    images = subject.for_encoder(subject.first).pixels / 255
    rows = {"image": images if subject.method.startswith(TIMM) else sharp(subject.first)}
    weights = attention_weights(subject.encoder, common.normalize(images))
    for head, x in enumerate(weights.unbind(1), start=1):
        rows[f"head {head}"] = spread(x / x.amax(dim=1, keepdim=True), images.shape[-1])
    return Picture(f"{subject.method}: bright is where the last block looks", rows)


def captions(images: Images) -> list[str]:
    pairs = zip(images.labels, images.names, strict=True)
    return [images.classes[label] if label >= 0 else Path(name).stem for label, name in pairs]


def neighbours(subject: Subject) -> Picture:
    """each image's nearest neighbours by its features, and by an untrained encoder's"""
    images = subject.images[torch.arange(min(5000, len(subject.images)))]
    if len(images) < 2:
        raise InputError("neighbours need two images or more; give --data a folder")

    def nearest(encoder: Any, count: int) -> list[Images]:
        x = common.features(encoder, subject.for_encoder(images))
        x = x - x.mean(dim=0)
        distances = torch.cdist(x[: len(subject.first)], x).fill_diagonal_(torch.inf)
        return [images[i] for i in distances.topk(min(count, len(x) - 1), largest=False).indices.T]

    rows = {"image": subject.first}
    rows |= {f"neighbour {i}": x for i, x in enumerate(nearest(subject.encoder, 4), start=1)}
    rows["neighbour 1,\nuntrained"] = nearest(subject.untrained(), 1)[0]
    names = {row: captions(x) for row, x in rows.items()}
    caption = f"{subject.method}: nearest in feature space, among {len(images)} images"
    return Picture(caption, {row: sharp(x) for row, x in rows.items()}, names)


def correlation(subject: Subject) -> Picture:
    """Barlow Twins' matrix C, on one batch"""
    model = subject.model
    script = sys.modules[type(model).__module__]
    if not hasattr(script, "cross_correlation"):
        raise InputError(f"the correlation matrix is Barlow's, and {subject.method} has none")
    batch = subject.images[torch.arange(min(model.cfg.batch_size, len(subject.images)))]
    z = [model.projector(model.encoder(view)) for view in model.views(batch.pixels / 255)]
    c = script.cross_correlation(*z)
    caption = f"C, the first {min(64, len(c))} of {len(c)} features. Mean diagonal: "
    return Picture(f"{caption}{c.diagonal().mean():.2f}", {"matrix": c[:64, :64]})


PICTURES = {f.__name__: f for f in (neighbours, attention, reconstructions, views, correlation)}
SHOWS = {name: about for name, (_, about) in curves.FIGURES.items()}
SHOWS |= {"sweep": "accuracy, or a run's last kNN, against the flags of --by"}
SHOWS |= {"confusions": "which class is taken for which"}
SHOWS |= {name: f"from a checkpoint: {f.__doc__}" for name, f in PICTURES.items()}


@dataclass
class Config:
    figure: str = positional("what to draw: one of the list above", choices=SHOWS, metavar="FIGURE")
    inputs: tuple[Path, ...] = positional("probe tables, runs and logs; or a checkpoint, timm:NAME")
    out: Path | None = flag(None, "a .png, .pdf or .svg file (default: runs/FIGURE.png)")
    size: tuple[float, float] | None = flag(
        None, "width and height, in inches", least=1, most=50, metavar=("WIDTH", "HEIGHT")
    )
    task: str = flag("", "draw only this task's scores, such as cifar10")
    protocol: str = flag("", "draw only this protocol's scores, as the table names it")
    title: str = flag("", "the title of the figure's one panel, or else of the whole figure")
    series: tuple[str, ...] = flag((), "draw only these, and name them: moco:MoCo 'mae:Our MAE'")
    difference: tuple[str, str] | None = flag(
        None, "draw A minus B, paired by seed", metavar=("A", "B")
    )
    by: tuple[str, ...] = flag((), "a sweep's one or two flags, with no dashes: lr batch-size")
    table: Path | None = flag(None, "also write the table, to a .md or a .tex file")
    score: str | None = flag(None, "which epoch of a probe to show", choices=("best", "last"))
    published: bool = flag(True, "mark the papers' values")
    data: str | None = flag(None, "a picture's images: any set or file (default: the run's)")
    label_column: str | None = flag(None, "which column of a table holds their classes")
    bands: str | None = flag(None, "which bands are red, green and blue, such as 3,2,1")
    query: tuple[str, ...] = flag((), "which of them to show: by file name, or by class")
    seed: int = flag(0, "the seed of a picture's images and views", least=0, most=2**32 - 1)
    script: Path | None = flag(None, "the method's script, if it is not found by its name")
    cache: str | None = flag(None, "where decoded images go (default: the run's)")


def queries_first(images: Images, queries: tuple[str, ...]) -> Images:
    """Each query is the end of a file's path, or else a class, of which it takes the next image."""
    rows: list[int] = []
    for query in queries:
        ending = f"/{Path(query).as_posix()}"
        found = [i for i, name in enumerate(images.names) if f"/{name}".endswith(ending)]
        found = found or [i for i, name in enumerate(images.names) if ending.endswith(f"/{name}")]
        if not found and query in images.classes:
            found = (images.labels == images.classes.index(query)).nonzero().flatten().tolist()
        if not (found := [i for i in found if i not in rows]):
            raise InputError(f"--query {query} is no class and no image, such as {images.names[0]}")
        rows.append(found[0])
    return images[torch.tensor([*dict.fromkeys([*rows, *range(len(images))])])]


def picture(cfg: Config) -> Any:
    name, needs_script = cfg.inputs[0].as_posix(), cfg.figure not in ("neighbours", "attention")
    if len(cfg.inputs) > 1:
        raise InputError(f"{cfg.figure} takes one checkpoint")
    encoder: Any
    if name.startswith(TIMM):
        if needs_script or not cfg.data:
            raise InputError(f"{name} has only neighbours and attention, and they need --data")
        encoder, model, size = baselines.Pretrained(name), None, 64
    elif name.endswith(".py"):  # views need no trained weights
        if cfg.figure != "views" or not cfg.data:
            raise InputError("only views can be drawn from a script, and they need --data")
        script = scripts.load(Path(name))
        name, model = Path(name).stem, script.Model(script.Config())
        encoder = next(x for x in model.modules() if isinstance(x, common.Encoder))
        size = encoder.image_size
    else:
        saved = pretrained.load(name)
        name, encoder = saved["method"], common.load_encoder(saved)
        size = encoder.image_size
        model = scripts.rebuild(saved, cfg.script)[0] if needs_script else None
    if cfg.data:
        how = Reading(size, Path(cfg.cache or cli.CACHE), cfg.label_column, cfg.bands)
        images = sources.for_pictures(cfg.data, how)
        images = images[common.nested_order(images.labels, cfg.seed)]
    else:
        images = common.training_images(saved, None, cfg.cache)
    images = queries_first(images, cfg.query)
    if len(images) == 1 and cfg.figure in ("views", "reconstructions"):  # a new draw in each column
        images = images[torch.zeros(SHOWN, dtype=torch.long)]
    subject = Subject(name, model, encoder, images, len(cfg.query) or SHOWN)
    torch.manual_seed(cfg.seed)
    with torch.no_grad():
        return charts.draw_picture(*PICTURES[cfg.figure](subject))


def defaults(results: Results, name: str, script: Path | None) -> dict[str, str]:
    """Each method's default for one flag. A table stores only flags that differ from these."""
    found = {}
    for method in {row["method"] for row in results.rows + results.runs}:
        path = script or scripts.find(method)
        if not (path and hasattr(usual := scripts.load(path).Config(), name.replace("-", "_"))):
            raise InputError(f"{method}.py has no --{name}; if it lies elsewhere, give --script")
        found[method] = str(getattr(usual, name.replace("-", "_")))
    return found


def compared(cfg: Config, results: Results, points: list[Point]) -> list[Point]:
    """The series that were asked for, or the difference of two."""
    points = thesis.choose(points, cfg.difference or cfg.series)
    chosen = [*dict.fromkeys(p.series for p in points if not p.series.kind)]
    if not cfg.difference:
        reasons = (thesis.why_apart(points, a, b, paired=False) for a, b in combinations(chosen, 2))
        results.remarks.update(filter(None, reasons))
        return points
    if len(chosen) != 2:
        raise InputError("--difference needs two different series")
    a, b = chosen
    if reason := thesis.why_apart(points, a, b, paired=True):
        raise InputError(reason)
    sources = [results.varies({"method": s.method}, "method", "source") - {""} for s in (a, b)]
    if all(sources) and sources[0].isdisjoint(sources[1]):
        why = "so one seed does not give both the same images"
        results.remarks.add(f"{a.label} and {b.label} drew from different sets of images, {why}")
    return [*curves.differences(points, a, b)]


def chart(cfg: Config) -> Any:
    results = Results([*cfg.inputs], cfg.score or "last", cfg.task, cfg.protocol)
    summary = selection.table(results) if cfg.figure == "checkpoints" else None
    if cfg.figure == "confusions":
        return charts.draw_confusions(results.rows + results.baselines)
    if cfg.figure == "sweep":
        flags = {cli.flag_name(name): defaults(results, name, cfg.script) for name in cfg.by}
        points = [*curves.sweep(results, flags)]
    else:
        points = [*curves.FIGURES[cfg.figure][0](results)]
    if not points:
        raise InputError(f"these inputs hold nothing that the figure '{cfg.figure}' shows")
    marks = charts.published_points(cfg.figure, points) if cfg.published else []
    if marks and not cfg.difference:
        results.score, marked = cfg.score or "best", {mark.panel for mark in marks}
        pairs = zip(points, curves.FIGURES[cfg.figure][0](results), strict=True)
        points = [best if last.panel in marked else last for last, best in pairs]
        points += charts.published_points(cfg.figure, points)
    if cfg.difference or cfg.series:
        points = compared(cfg, results, points)
    if is_alone := len({point.panel for point in points}) == 1:
        points = [p._replace(panel=p.panel._replace(name=cfg.title)) for p in points]
    panels = charts.group(points)
    if len({panel._replace(test="") for panel in panels}) < len(panels):
        results.remarks.add("scores on different test images cannot be compared, so they are apart")
    for remark in sorted(results.remarks):
        note(remark)
    if cfg.table:
        thesis.write(cfg.table, [summary] if summary else thesis.tables(panels))
    if summary:
        print(selection.as_text(*summary))
    elif cfg.figure == "verdict":
        print(verdict(results))
    else:
        charts.print_table(panels)
    return charts.draw(panels, cfg.size, "" if is_alone else cfg.title)


def is_a_figure(path: Path) -> bool:
    """Matplotlib names itself at the start of a PNG or an SVG, and opens a PDF in its own way."""
    with open(path, "rb") as file:
        start = file.read(1500)
    if start.startswith(b"%PDF"):
        return b"\n%\xac\xdc \xab\xba\n" in start[:20]
    return not start or b"Matplotlib" in start


def main(argv: list[str] | None = None) -> Any:
    figures = "\n".join(f"  {name:<16} {about}" for name, about in SHOWS.items())
    cfg = cli.parse(Config, argv, f"{__doc__}\n{figures}")
    out = cfg.out or Path("runs", f"{cfg.figure}.png")
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, which {out} does not")
    if out.is_file() and not is_a_figure(out):
        raise InputError(f"{out} is no figure of plot.py's; choose another --out, or delete it")
    if cfg.table and cfg.table.suffix not in thesis.FORMATS:
        raise InputError(f"--table must end in .md or .tex, which {cfg.table} does not")
    if len(cfg.by) not in ((1, 2) if cfg.figure == "sweep" else (0,)):
        raise InputError("sweep needs --by with one flag or two, and no other figure takes it")
    figure = picture(cfg) if cfg.figure in PICTURES else chart(cfg)
    if cfg.title and cfg.figure in (*PICTURES, "confusions"):
        charts.as_typed(figure.suptitle(cfg.title))
    figure.set_size_inches(cfg.size or figure.get_size_inches())
    embedded = cli.extra("matplotlib", "plot.py").rc_context({"pdf.fonttype": 42})  # TrueType
    with atomic(out) as partial, embedded:
        figure.savefig(partial, format=out.suffix[1:].lower(), dpi=110)
    outputs.sign(out)  # so that it is never read as an image of a data set
    note(f"written to {out}")
    return figure


if __name__ == "__main__":
    common.launch(main)
