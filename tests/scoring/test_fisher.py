"""The estimators against exact values, closure on curves with a known answer, and fisher.py."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import METHODS, ROOT, contents, drawn, read_csv, scrambled, toy_flags, train
from torch import nn

import barlow
import common
import fisher
import mae
import plot
from small_data_ssl import images as store, scripts
from small_data_ssl.cli import InputError


def squared_norm(output, weights, direction=None):
    gradients = torch.autograd.grad(output, weights, direction, retain_graph=True)
    return sum(float(gradient.square().sum()) for gradient in gradients)


def all_signs(count):
    return [torch.tensor(signs) for signs in itertools.product((-1.0, 1.0), repeat=count)]


def mean_over_signs(model, views, count):
    return np.mean([sum(fisher.image_estimate(model, views, s).values()) for s in all_signs(count)])


class Line(nn.Module):
    """loss = (w . mean colour of the batch)^2 / 2, whose gradient can be written down."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 1, bias=False)
        self.encoder.pooled = None

    def views(self, images):
        return (images.mean(dim=(2, 3)),)

    def forward(self, colours):
        return self.encoder(colours).mean() ** 2 / 2


def test_the_batch_estimate_and_its_error_match_all_possible_batches():
    model, pixels = Line(), torch.randint(256, (5, 3, 1, 1), dtype=torch.uint8)
    w, colours = model.encoder.weight.detach()[0].numpy(), pixels.flatten(1).numpy() / 255
    means = [colours[list(pair)].mean(axis=0) for pair in itertools.combinations(range(5), 2)]
    exact = np.array([(w @ m) ** 2 * (m @ m) for m in means])
    images = store.Images(pixels, torch.arange(5), torch.zeros(5), np.arange(5), *torch.zeros(2, 5))
    args = fisher.Config((), batches=1000)
    samples = list(fisher.estimates(model, images, 2, args))
    assert all(np.isclose(sample["embedding"], exact, rtol=1e-4).any() for sample in samples)
    row = fisher.summarize(samples)
    assert row["stderr"] == pytest.approx(exact.std() / math.sqrt(1000), rel=0.1)
    assert row["trace"] == pytest.approx(exact.mean(), abs=3 * row["stderr"])


def test_for_a_mean_over_images_the_image_estimate_is_the_empirical_fisher_trace():
    model = scrambled(mae.Model(mae.Config(arch="micro", image_size=16, decoder_width=16)))
    views = model.views(torch.rand(3, 3, 16, 16))
    weights = [p for p in model.encoder.parameters() if p.requires_grad]
    each = [squared_norm(model(*(x[i, None] for x in views)), weights) for i in range(3)]
    assert mean_over_signs(model, views, 3) == pytest.approx(np.mean(each), rel=1e-4)


@pytest.mark.parametrize("method", ["barlow", "extras.simclr"])  # two passes, and one for both
def test_for_a_coupled_loss_it_sums_each_images_share_over_its_views(method):
    script = scripts.load(ROOT / f"{method.replace('.', '/')}.py")
    model, outputs = scrambled(script.Model(script.Config(arch="micro", image_size=8))), []
    views = model.views(torch.rand(4, 3, 8, 8))
    with model.encoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
        loss = model(*views)
    pulls = torch.cat(torch.autograd.grad(loss, outputs)).view(2, 4, -1)
    weights, shares = list(model.encoder.parameters()), []
    for i in range(4):
        own_views = torch.stack([view[i] for view in views])
        shares.append(squared_norm(model.encoder(own_views), weights, pulls[:, i]))
    assert mean_over_signs(model, views, 4) == pytest.approx(4 * sum(shares), rel=1e-3)


def test_each_block_has_its_own_share():
    model = barlow.Model(barlow.Config(arch="micro", image_size=8, projector_width=8))
    views = model.views(torch.rand(4, 3, 8, 8))
    parts, loss = fisher.batch_estimate(model, views), model(*views)
    assert list(parts) == ["embedding", *(f"block_{i}" for i in (1, 2, 3, 4)), "norm", "heads"]
    for part, module in (("block_2", model.encoder.blocks[1]), ("heads", model.projector)):
        assert parts[part] == pytest.approx(squared_norm(loss, [*module.parameters()]), rel=1e-4)
    assert sum(parts.values()) == pytest.approx(squared_norm(loss, [*model.parameters()]), rel=1e-4)
    assert fisher.part_of("encoder.layer3.0.conv1.weight", "encoder.") == "block_3"


def test_recomputing_blocks_changes_no_number():
    model = barlow.Model(barlow.Config(arch="micro", image_size=8, projector_width=8))
    views, signs = model.views(torch.rand(4, 3, 8, 8)), all_signs(4)[5]
    plain = fisher.image_estimate(model, views, signs)
    fisher.recompute_blocks(model)
    assert fisher.image_estimate(model, views, signs) == pytest.approx(plain)


# Closure

RULE = fisher.Config(())


def hump(epochs):
    """Peaks at epoch 100, falls in a line until 400, and is flat from there."""
    return np.interp(epochs, [0, 100, 400], [0.1, 1, 0.2])


@pytest.mark.parametrize(("every", "noise"), [(50, 0), (1, 0), (50, 0.05), (10, 0.1), (1, 0.3)])
def test_closure_is_found_at_the_knee(every, noise):
    epochs = np.arange(0, 1001, every)
    for seed in range(10):
        values = 1e6 * hump(epochs) * np.random.RandomState(seed).lognormal(0, noise, len(epochs))
        values[0] = 1e9  # an untrained network's
        peak, closed = fisher.describe(epochs, values, RULE)[:2]
        assert 50 <= peak <= 200 and 380 <= closed <= 500


@pytest.mark.parametrize(
    "curve",
    [
        lambda t: 1 + t,
        lambda t: 1 - np.exp(-t / 50),  # rises, then is flat at its peak
        lambda t: np.ones(len(t)),
        lambda t: np.interp(t, [0, 100, 1000], [0.1, 1, 0.1]),  # still falling
        lambda t: np.interp(t, [0, 100, 500, 1000], [0.1, 1, 1, 0.1]),  # a broad top
        lambda t: np.interp(t, [0, 100, 200, 600, 1000], [0.1, 1, 0.2, 0.2, 2]),  # a later peak
    ],
)
@pytest.mark.parametrize("every", [1, 50])
def test_other_curves_do_not_close(curve, every):
    epochs = np.arange(0, 1001, every)
    noise = np.random.RandomState(0).lognormal(0, 0.02, len(epochs))
    assert fisher.describe(epochs, curve(epochs) * noise, RULE)[1] is None


READINGS = [(1, 0.3), (1, 0.05), (10, 0.1), (25, 0.05), (50, 0.03)]  # every so many epochs, noise


def made(curve, every, noise):
    """The shape that is found in each of six noisy copies of a curve."""
    epochs = np.arange(0, 1001, every)
    for seed in range(6):
        values = curve(epochs) * np.random.RandomState(seed).lognormal(0, noise, len(epochs))
        yield fisher.describe(epochs, values, RULE)


@pytest.mark.parametrize(("every", "noise"), READINGS)
@pytest.mark.parametrize("start_up", [0, 5, 50])
@pytest.mark.parametrize(("top", "knee", "fade"), [(100, 400, 3), (400, 700, 10)])
def test_the_hump_is_found_behind_a_start_up(top, knee, fade, start_up, every, noise):
    def curve(t):
        return np.interp(t, [0, top, knee], [0.1, 1, 0.2]) + start_up * np.exp(-t / fade)

    for peak, closed, only_falls in made(curve, every, noise):
        assert abs(peak - top) <= 70 and -30 <= closed - knee <= 110 and not only_falls


@pytest.mark.parametrize(("every", "noise"), READINGS)
def test_a_start_up_that_hides_the_rise_does_not_move_the_level(every, noise):
    for shape in made(lambda t: hump(t) + 50 * np.exp(-t / 10), every, noise):
        assert 380 <= shape.level <= 510


@pytest.mark.parametrize(("every", "noise"), READINGS)
@pytest.mark.parametrize("start_up", [5, 50])
def test_a_trace_with_no_hump_only_falls(start_up, every, noise):
    for peak, level, only_falls in made(lambda t: 1 + start_up * np.exp(-t / 100), every, noise):
        assert peak is None and only_falls and 200 <= level <= 520


@pytest.mark.parametrize(("every", "noise"), READINGS)
def test_noise_alone_has_no_shape(every, noise):
    assert set(made(np.ones_like, every, noise)) == {fisher.Shape(None, None, False)}


@pytest.mark.parametrize(("every", "noise"), READINGS)
@pytest.mark.parametrize("place", [600, 1000])
def test_a_lone_spike_is_no_peak(place, every, noise):
    def curve(t):
        return (1 + 5 * np.exp(-t / 100)) * np.where(t == place, 1000, 1)

    for peak, level, only_falls in made(curve, every, noise):
        assert peak is None and only_falls and 200 <= level <= 520


def test_a_small_spike_in_a_smooth_trace_is_no_peak():
    values = [9, 4, 2, 1.2, 1, 1, 1, 1.3, 1, 1, 1, 1]
    assert fisher.describe(range(1, 13), values, RULE) == (None, 5, True)


def test_a_measured_spike_is_no_peak_but_two_high_points_are():
    values = [1279, 468, 357, 258, 191, 685, 214, 186, 175, 165]  # Barlow Twins on EuroSAT
    assert fisher.describe(range(1, 11), values, RULE).peak is None
    values[6] = 650
    assert fisher.describe(range(1, 16), values + [160] * 5, RULE).peak == 6


def test_a_pause_shorter_than_p_readings_is_no_closure():
    values = [5, 10, 10, 8, 6, 6, 6, 6, 4, 2, 2, 2, 2, 2, 2]
    assert fisher.describe(range(1, 16), values, fisher.Config((), patience=3))[1] == 11
    assert fisher.describe(range(1, 16), values, fisher.Config((), patience=2))[1] == 6
    assert fisher.describe([0, 1, 2], [3, 2, 1], RULE)[:2] == (None, None)


# The command


@pytest.mark.parametrize("estimator", ["batch", "image"])
@pytest.mark.parametrize("method", METHODS)
def test_it_repeats_itself_and_changes_no_file(method, estimator, finished):
    run = shutil.copytree(finished(method), Path("run"))
    before = contents(run)
    name = {"batch": "fisher.csv", "image": "fisher_image.csv"}[estimator]
    listed = name.replace(".csv", "_listed.csv")
    for paths in (["run"], ["run/epoch_0004.pt", "run/final.pt", "run/epoch_0000.pt"]):
        fisher.main([*paths, "--batches", "2", "--estimator", estimator])
    tables = [read_csv(run / file) for file in (name, listed)]
    assert [row["epoch"] for row in tables[0]] == ["0", "2", "4"] and tables[0][::2] == tables[1]
    assert contents(run) == before | {file: (run / file).read_bytes() for file in (name, listed)}
    assert len({row["trace"] for row in tables[0]}) == 3
    shares = [float(value) for column, value in tables[0][1].items() if "share_" in column]
    assert sum(shares) == pytest.approx(1, abs=1e-4) and float(tables[0][1]["stderr"]) > 0


def test_the_trace_is_the_squared_gradient_norm_that_training_logs(data, monkeypatch):
    """With no augmentation and all images in a batch, the two are the same number."""
    run = shutil.copy(ROOT / "barlow.py", "mine.py")  # a student's copy, found by its name
    Path(run).write_text(
        Path(run).read_text().replace("view(solarize=0.0), view(solarize=0.2)", "images, images**2")
    )
    script = scripts.load(Path(run))
    flags = "--n 8 --schedule cosine --epochs 2 --save-every 1 --eval-every 0"
    script.main(common.parse(script.Config, toy_flags("barlow", data, "run", flags)))
    assert torch.load("run/final.pt")["method"] == "mine"
    fisher.main(["run", "--batches", "2"])
    fisher.main(["run", "--estimator", "log"])
    measured, logged = (read_csv(f"run/{name}.csv") for name in ("fisher", "fisher_log"))
    traces = [[float(row["trace"]) for row in rows] for rows in (measured[:2], logged)]
    assert traces[0] == pytest.approx(traces[1], rel=1e-3)


def test_the_log_selects_the_first_snapshot_from_closure_on(finished, capsys):
    run = Path("run")
    run.mkdir()
    saved = torch.load(finished("barlow") / "epoch_0002.pt")
    for epoch in (300, 600, 900):
        torch.save(saved | {"epoch": epoch, "step": 2 * epoch}, run / f"epoch_{epoch:04d}.pt")

    def look(curve, rank=lambda epoch: 9):
        rows = [f"{2 * e},{e},stable,{curve(e) ** 0.5},{rank(e)}" for e in range(1, 1001)]
        lines = ["step,epoch,phase,grad_norm,effective_rank", "0,0,warmup,,5", *rows]
        (run / "log.csv").write_text("\n".join([*lines, "1000,500,cooldown,99,"]))
        fisher.main(["run", "--estimator", "log"])
        return capsys.readouterr().out

    for rank in (lambda epoch: 1.1, lambda epoch: 90 if epoch < 700 else 8):
        said = look(hump, rank)
        assert "collapsed" in said and "use:" not in said and not (run / "selected.txt").exists()
    said = look(hump, lambda epoch: 1.1 if epoch < 50 else 9)  # an early dip is no collapse
    assert "peak: epoch 1" in said and "closure: epoch 4" in said and "epoch_0600.pt" in said
    assert (run / "selected.txt").read_text() == "epoch_0600.pt"
    said = look(lambda epoch: 1 + 50 * math.exp(-epoch / 30))
    assert "only falls" in said and "levels off at epoch 2" in said and "epoch_0300.pt" in said
    table = read_csv(run / "fisher_log.csv")
    assert [sum(int(row[c]) for row in table) for c in ("peak", "closure", "levels_off")] == [
        0,
        0,
        1,
    ]
    (run / "fisher.csv").touch()  # the batch estimator's choice stands
    assert "has not closed" in look(lambda epoch: epoch) and (run / "selected.txt").exists()
    (run / "fisher.csv").unlink()
    assert "withdrawn" in look(lambda epoch: epoch) and not (run / "selected.txt").exists()


def test_snapshots_of_one_epoch_are_told_apart_by_their_steps(data):
    train(data, flags="--batch-size 4 --epochs 1 --schedule cosine --save-steps 1")
    fisher.main(["run", "--batches", "2"])
    rows = read_csv("run/fisher.csv")
    assert [row["epoch"] for row in rows] == [*"01111"]
    assert [row["step"] for row in rows] == [*"01234"] and len({r["trace"] for r in rows}) == 5
    (panel,) = drawn(plot.main(["fisher", "run", "--no-published"])).values()
    assert panel["barlow"] == {int(row["step"]): float(row["trace"]) for row in rows}


def test_a_collapse_is_seen_in_the_weights_of_a_run_with_no_monitor(data, capsys):
    run = train(data, flags="--schedule cosine --epochs 4 --save-every 1 --eval-every 0")
    command = "run --batches 2 --drop 0 --tolerance inf --patience 1".split()
    fisher.main(command)
    assert "use:" in capsys.readouterr().out and (run / "selected.txt").exists()
    saved = torch.load(run / "epoch_0004.pt")
    saved["model"]["encoder.norm.weight"][1:] = 0  # only one feature still varies
    torch.save(saved, run / "epoch_0004.pt")
    fisher.main(command)
    said = capsys.readouterr().out
    assert "collapsed" in said and "use:" not in said and not (run / "selected.txt").exists()
    assert float(read_csv(run / "fisher.csv")[-1]["effective_rank"]) == 1


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"method": "gone"}, "", "made by gone.py; give its path with --script"),
        (
            {"method": "probe"},
            "",
            "probe.py is no method script",
        ),  # no checkpoint gets other code imported
        ({"method": "mae"}, "", "does not fit"),
        ({"fingerprint": 0}, "", "holds other images"),
        ({}, "--data nowhere", "nowhere does not exist.* give --data"),
        ({}, "--out notes.csv", "choose another --out"),
    ],
)
def test_bad_input_is_named(finished, change, flags, cause):
    torch.save(torch.load(finished("barlow") / "final.pt") | change, "one.pt")
    Path("notes.csv").write_text("a,b\n")
    with pytest.raises(InputError, match=cause):
        fisher.main(["one.pt", *flags.split()])
    assert Path("notes.csv").read_text() == "a,b\n" and not Path("fisher.csv").exists()


def test_a_checkpoint_cannot_get_another_program_run(finished):
    Path("tidy.py").write_text("open('ran', 'w').close()  # run = common.Run(")
    torch.save(torch.load(finished("barlow") / "final.pt") | {"method": "tidy"}, "one.pt")
    with pytest.raises(InputError, match="tidy.py is no method script"):
        fisher.main(["one.pt"])
    assert not Path("ran").exists()


def test_a_script_is_known_by_what_it_defines():
    Path("mine.py").write_text("from barlow import Config, Model, main")
    Path("other.py").write_text("class Model: ...")
    assert scripts.load(Path("mine.py")).Model is barlow.Model
    with pytest.raises(InputError, match="no method script"):
        scripts.load(Path("other.py"))


def test_it_needs_the_snapshots_of_one_run(data, finished):
    with pytest.raises(InputError, match="has no snapshots"):
        fisher.main([str(train(data, flags="--save-every 0 --epochs 1 --eval-every 0"))])
    with pytest.raises(InputError, match="different runs"):
        fisher.main([str(finished("barlow") / "final.pt"), "run/final.pt"])
