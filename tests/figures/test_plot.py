"""What plot.py draws from made-up tables, and the pictures of a checkpoint."""

from pathlib import Path

import pytest
import torch
from helpers import METHODS, ROOT, drawn, for_pretraining, save, scrambled

import common
import mae
import plot
from small_data_ssl import augment
from small_data_ssl.cli import InputError
from small_data_ssl.shapes import draw_shapes
from small_data_ssl.tables import write_csv


def table(*rows):
    usual = {"checkpoint": "run/final.pt", "method": "barlow", "n": 1000, "seed": 1}
    usual |= {"task": "mean", "protocol": "vtab", "data": "vtab", "flags": "--epochs 9", "epoch": 9}
    write_csv(Path("scores.csv"), [usual | {"last": row["best"]} | row for row in rows])
    return "scores.csv"


def test_curves_have_a_band_a_baseline_and_marked_published_values(capsys):
    path = table(
        {"best": 30},
        {"best": 33, "seed": 2},
        {"best": 40, "n": 4000},
        {"best": 50, "flags": "--epochs 9 --lr 0.1"},
        {"best": 20, "method": "random", "n": 0},
        {"best": 99, "task": "cifar"},  # a task of the bundle, a snapshot and a deficit stay out
        {"best": 99, "checkpoint": "run/epoch_0003.pt"},
        {"best": 99, "deficit": "0:1"},
        *({"best": 99, "checkpoint": f"run/{n}.pt"} for n in ("best", "last", "final_3_epochs")),
    )
    figure = plot.main(["curves", path])
    ((title, lines),) = drawn(figure).items()
    assert title == "mean, vtab" and lines["barlow"] == {1000: 31.5, 4000: 40}
    assert lines["barlow --lr 0.1"] == {1000: 50} and set(lines["random"].values()) == {20}
    assert lines["published: barlow"][100_000] == 39.2
    (axes,) = figure.axes
    assert {tuple(v) for v in axes.collections[0].get_paths()[0].vertices} == {
        (1000, 30),
        (1000, 33),
        (4000, 40),
    }
    marks = {line.get_label(): (line.get_marker(), line.get_linestyle()) for line in axes.lines}
    assert marks["published: barlow"] == ("D", "None") != marks["barlow"]
    assert "31.5  (30 to 33, 2 runs)" in capsys.readouterr().out
    assert Path("runs/curves.png").read_bytes().startswith(b"\x89PNG")


def test_only_seeds_are_averaged():
    usual = {"pool": "cls", "arch": "tiny", "task": "cifar10"}
    random = usual | {"method": "random", "n": 0, "checkpoint": "random"}
    rows = [usual, usual | {"pool": "mean"}, usual | {"deficit": "0:1"}, random]
    rows.append(random | {"arch": "resnet50"})
    path = table(*(row | {"best": i} for i, row in enumerate(rows)))
    (lines,) = drawn(plot.main(["snapshots", path])).values()
    assert {name: set(line.values()) for name, line in lines.items()} == {
        "barlow pool=cls": {0},
        "barlow pool=mean": {1},
        "barlow --deficit 0:1 pool=cls": {2},
        "random arch=tiny": {3},
        "random arch=resnet50": {4},
    }


def test_a_partial_mean_is_titled_in_words():
    tasks = "mean_natural_partial_1_of_7", "mean_partial_4_of_19"
    figure = plot.main(["curves", table(*({"best": 1, "task": task} for task in tasks))])
    assert {*drawn(figure)} == {"natural (1 of 7 tasks), vtab", "mean (4 of 19 tasks), vtab"}


def test_a_partial_bundle_or_another_protocol_gets_no_published_values():
    path = table({"best": 1, "task": "mean_partial_4_of_19"}, {"best": 1, "protocol": "knn"})
    assert [list(lines) for lines in drawn(plot.main(["curves", path])).values()] == [
        ["barlow"]
    ] * 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("curves gone.csv", "gone.csv does not exist"),
        ("log .", "has no run.json"),
        ("deficits scores.csv", "hold nothing that the figure 'deficits' shows"),
        ("curves other.csv", "no column is 'checkpoint'"),
        ("curves comma.csv", "row 2, (best|last): 'n/a' is not a number"),
        ("curves scores.csv --out scores.csv", "--out must end in"),
    ],
)
def test_bad_input_is_named(flags, cause):
    Path(table({"best": "n/a"})).rename("comma.csv")
    Path("other.csv").write_text(Path(table({"best": 1})).read_text().replace(",", "|"))
    with pytest.raises(InputError, match=cause):
        plot.main(flags.split())


@pytest.mark.parametrize("method", METHODS)
def test_every_method_shows_its_views(method, finished):
    figure = plot.main(["views", str(finished(method) / "final.pt")])
    images = [axes.images[0].get_array().tobytes() for axes in figure.axes]
    rows = [tuple(images[i : i + plot.SHOWN]) for i in range(0, len(images), plot.SHOWN)]
    expected = {"dino": 7, "extras.dinov2": 9, "mae": 4, "ijepa": 5, "extras.frugal": 5}.get(
        method, 3
    )
    assert len(rows) == expected and len(set(rows)) == expected


@pytest.fixture
def subject(data):
    images = for_pretraining(str(data), 32, "cache")[0]
    model = scrambled(mae.Model(mae.Config(arch="micro", image_size=32, decoder_width=16)))
    return plot.Subject("mae", model, model.encoder, images)


def test_a_perfect_decoder_reconstructs_the_view(subject, monkeypatch):
    view, visible, hidden = subject.model.views(subject.first.pixels / 255)
    truth = common.take(common.patchify(view, 8), hidden)
    truth = (truth - truth.mean(2, keepdim=True)) / (truth.var(2, keepdim=True) + 1e-6).sqrt()
    monkeypatch.setattr(subject.model, "views", lambda _: (view, visible, hidden))
    monkeypatch.setattr(subject.model.decoder, "forward", lambda *_: truth)
    caption, rows, _ = plot.reconstructions(subject)
    torch.testing.assert_close(rows["painted in"], rows["view"])
    assert torch.isclose(rows["encoder sees"], rows["view"]).float().mean() == pytest.approx(
        0.25, abs=0.01
    )
    assert "come from the original" in caption
    monkeypatch.setattr(subject.model.decoder, "forward", lambda *_: 0 * truth)
    torch.testing.assert_close(
        plot.reconstructions(subject).rows["painted in"], rows["patch means alone"]
    )


def test_attention_is_timms(subject):
    timm = pytest.importorskip("timm.models.vision_transformer")
    theirs = timm.VisionTransformer(32, 8, embed_dim=64, depth=4, num_heads=2, num_classes=0)
    theirs.load_state_dict(subject.encoder.state_dict())
    seen, last, images = [], theirs.blocks[-1].attn, augment.normalize(subject.first.pixels / 255)
    last.fused_attn = False
    last.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    theirs(images)
    torch.testing.assert_close(
        plot.attention_weights(subject.encoder, images), seen[0][:, :, 0, 1:]
    )


def test_neighbours_are_the_nearest_other_images_and_have_their_classes_names(subject):
    x, (_, rows, names) = common.features(subject.encoder, subject.images), plot.neighbours(subject)
    second = subject.images[(x - x[3]).norm(dim=1).argsort()[2:3]]
    assert torch.equal(rows["neighbour 2"][3], plot.sharp(second)[0])
    assert names["neighbour 2"][3] == second.names[0].split("/")[1]
    assert not torch.equal(rows["neighbour 1"], rows["neighbour 1,\nuntrained"])


def test_an_attention_map_holds_nothing_of_the_image(subject):
    maps = plot.attention(subject).rows["head 2"]
    weights = plot.attention_weights(subject.encoder, augment.normalize(subject.first.pixels / 255))
    torch.testing.assert_close(maps[0, 0, ::8, ::8].flatten(), weights[0, 1] / weights[0, 1].max())


@pytest.fixture
def photos():
    for i in range(3):
        save(f"photos/holiday {i}.jpg", draw_shapes(str(i)).resize((90, 60)))
    return "photos"


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


@pytest.mark.parametrize("picture", ["neighbours", "attention", "reconstructions"])
def test_a_picture_takes_any_images(picture, finished, photos):
    command = [picture, str(finished("mae") / "final.pt"), "--data"]
    assert len(plot.main([*command, photos]).axes) == 3 * {"attention": 3}.get(picture, 4)
    if picture == "neighbours":
        assert titles(plot.main([*command, photos, "--query", "holiday 2.jpg"]))[0] == "holiday 2"
        assert titles(plot.main([*command[:2], "--query", "class3", "class1"]))[:2] == [
            "class3",
            "class1",
        ]
        with pytest.raises(InputError, match="--query cat is no class and no image"):
            plot.main([*command, photos, "--query", "cat"])
    else:
        assert plot.main([*command, "photos/holiday 1.jpg"]).axes


def test_a_scripts_views_of_one_photograph_differ_in_every_column(photos):
    command = [str(ROOT / "ijepa.py"), "--data", "photos/holiday 1.jpg"]
    images = [axes.images[0].get_array().tobytes() for axes in plot.main(["views", *command]).axes]
    assert len(images) == 5 * 8 and len({*images[:8]}) == 1 and len({*images[16:24]}) == 8
    with pytest.raises(InputError, match="only views"):
        plot.main(["attention", *command])


def test_two_pictures_take_a_timm_model(hub, photos):
    name = "timm:test_vit.r160_in1k"
    assert len(plot.main(["neighbours", name, "--data", photos]).axes) == 3 * 4
    maps = plot.main(["attention", name, "--data", photos]).axes[3:]
    assert len(maps) == 3 * hub.create_model("test_vit").blocks[0].attn.num_heads
    with pytest.raises(InputError, match="needs a ViT"):
        plot.main(["attention", "timm:test_resnet.r160_in1k", "--data", photos])


def test_the_correlation_matrix_is_barlows_alone(finished):
    figure = plot.main(["correlation", str(finished("barlow") / "final.pt")])
    c = figure.axes[0].images[0].get_array()
    assert c.shape == (32, 32) and 0.2 < abs(c).max() <= 1
    for picture, method in (("correlation", "moco"), ("reconstructions", "barlow")):
        with pytest.raises(InputError, match=f"and {method} has no"):
            plot.main([picture, str(finished(method) / "final.pt")])


def test_a_method_has_one_colour_whatever_else_is_drawn_and_its_twin_shares_it():
    def colours(*methods):
        rows = [{"method": m, "best": 40, "n": n} for m in methods for n in (10, 20)]
        twin = {"best": 30, "epoch": 0, "checkpoint": "run/epoch_0000.pt"}
        (axes,) = plot.main(["curves", table(*rows, *(row | twin for row in rows))]).axes
        return {line.get_label(): line.get_color() for line in axes.lines}

    few, many = colours("mae", "byol"), colours("byol", "dino", "barlow", "mae")
    assert few.items() <= many.items() and few["mae"] == few["mae, untrained"]
    assert len({many[method] for method in ("byol", "dino", "barlow", "mae")}) == 4


def test_a_point_that_was_still_rising_is_marked_as_a_lower_bound(capsys):
    rising = {10: "00", 20: "01", 40: "11", 80: ["", ""]}
    rows = [{"n": n, "seed": s, "best": n, "rising": rising[n][s]} for n in rising for s in (0, 1)]
    figure = plot.main(["curves", table(*rows), "--no-published"])
    assert figure.axes[0].collections[-1].get_offsets().tolist() == [[20, 20], [40, 40]]
    assert "lower bound" in figure.legends[0].get_texts()[-1].get_text()
    assert capsys.readouterr().out.count("lower bound") == 2
