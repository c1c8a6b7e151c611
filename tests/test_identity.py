"""A run is its settings, images and code. A score is its weights, test images and protocol."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    contents,
    drawn,
    load,
    read_csv,
    run_script,
    save,
    steer,
    toy_flags,
    train,
    write_vtab,
)

import barlow
import common
import fisher
import plot
import probe
from small_data_ssl.cli import InputError
from small_data_ssl.tables import write_csv

QUICK = "--schedule cosine --epochs 1 --warmup-steps 0 --eval-every 0"
LOSS = "return invariance + redundancy_weight * redundancy"


def mine(data, flags="", out="run", **changes):
    text = (ROOT / "barlow.py").read_text("utf-8")
    for old, new in changes.values():
        assert old in text
        text = text.replace(old, new)
    Path("mine.py").write_text(text, "utf-8")
    run_script("mine.py", toy_flags("barlow", data, out, f"{QUICK} {flags}"))
    return Path(out or "runs")


def score(*encoders, data, flags="--protocol knn"):
    probe.main([*map(str, encoders), "--data", str(data), *flags.split()])


def curves(*inputs):
    return drawn(plot.main(["curves", *map(str, inputs or ["runs/probe.csv"])]))


def test_an_edited_loss_is_refused_and_an_edited_comment_is_not(data, capsys):
    before = contents(mine(data))
    mine(data, a=("# (B, D);", "# shapes:"), b=("make two views agree", "other words"))
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="mine.py.*--restart .*--resume [^\n]*$"):
        mine(data, a=(LOSS, "return invariance"))
    assert contents(Path("run")) == before
    after = contents(mine(data, "--restart", a=(LOSS, "return invariance")))
    assert after["log.csv"] != before["log.csv"]
    assert contents(Path("run.1")).items() | {(".last.pt.lock", b"")} >= before.items()


def test_a_notebooks_edited_loss_is_refused_too(data):
    text = (ROOT / "barlow.py").read_text("utf-8").partition('if __name__ == "__main__"')[0]

    def cell(text):
        exec(text, names := {"__name__": "barlow", "__file__": "cell"})
        names["main"](common.parse(names["Config"], toy_flags("barlow", data, "run", QUICK)))

    cell(text)
    cell(text)
    with pytest.raises(InputError, match="other code"):
        cell(text.replace(LOSS, "return invariance"))
    scaled = text.replace(LOSS, f"{LOSS} * SCALE")
    shutil.rmtree("run")
    cell(f"{scaled}\nSCALE = 1")
    with pytest.raises(InputError, match="other code"):
        cell(f"{scaled}\nSCALE = 2")


def test_other_initial_weights_are_refused(data, finished):
    shutil.copy(finished("barlow") / "final.pt", "start.pt")
    train(data, flags=f"{QUICK} --init start.pt")
    shutil.copy(finished("barlow") / "epoch_0000.pt", "start.pt")
    with pytest.raises(InputError, match="other weights in start.pt"):
        train(data, flags=f"{QUICK} --init start.pt")


def test_resume_is_advised_only_where_it_works_and_needs_only_the_folder(data, capsys):
    images = Path(shutil.copytree(data, "set"))
    train(images, flags=QUICK)
    barlow.main(barlow.Config(out="run", resume=True))
    assert "already finished" in capsys.readouterr().err
    save("set/train/class0/new.png")
    with pytest.raises(InputError, match="--restart [^;]*$"):
        train(images, flags=f"{QUICK} --n 41")


@pytest.mark.parametrize("out", ["run", None])
def test_resume_goes_on_with_the_stored_settings(data, out):
    slow = "--schedule wsd --min-cooldown-steps 1"
    unbroken = mine(data, slow, "unbroken")
    folder = next(mine(data, slow, out).rglob("final.pt")).parent
    shutil.copy(folder / "stable.pt", folder / "last.pt")
    (folder / "final.pt").unlink()
    other_default = ("flag(0.01,", "flag(0.5,")
    with pytest.raises(SystemExit, match="--redundancy-weight 0.01, not 0.5"):
        mine(data, slow, out, a=other_default)
    mine(data, f"{slow} --resume", out, a=other_default)
    ours, theirs = (torch.load(run / "final.pt") for run in (folder, unbroken))
    torch.testing.assert_close(ours["model"], theirs["model"], atol=0, rtol=0)
    assert ours["code"] != theirs["code"]  # it is the work of two scripts


def test_advice_after_a_failure_works_as_it_is_given(data, monkeypatch):
    def fail_late(run):
        if run.state.step == 4 and run.cfg.lr > 0.01:
            run.encoder.cls_token.data.fill_(torch.nan)
        if run.batch_size > 8:
            raise torch.OutOfMemoryError

    steer(monkeypatch, fail_late, saving_share=torch.inf)
    with pytest.raises(SystemExit, match="try --batch-size 8$"):
        common.launch(lambda: train(data, flags="--lr 0.1 --batch-size 16"))
    with pytest.raises(SystemExit, match="a lower --lr"):
        common.launch(lambda: train(data, flags="--lr 0.1"))
    assert not Path("run.1").exists()  # the first run had made no progress
    assert (train(data) / "final.pt").exists() and torch.load("run.1/last.pt")["step"] == 4


def test_seeds_of_other_code_or_other_images_are_not_averaged(data):
    other = Path(shutil.copytree(data, f"B/{data.name}"))
    save(other / "train/class0/0.png")
    runs = [mine(data, "--seed 1", "a"), mine(data, "--seed 2", "b"), mine(other, "--seed 3", "c")]
    runs.append(mine(data, "--seed 4", "d", a=(LOSS, "return invariance")))
    score(*(run / "final.pt" for run in runs), data=data)
    (panel,) = curves().values()
    assert len(panel) == len(drawn(plot.main(["log", *map(str, runs)]))["loss"]) == 3


def test_other_test_images_get_another_panel_and_a_copy_of_the_same_does_not(data, finished):
    for place in "AB":
        shutil.copytree(data, f"{place}/imgs")
    score(finished("barlow") / "final.pt", data="A/imgs")
    score("pixels", data="B/imgs")
    assert [list(panel) for panel in curves().values()] == [["barlow", "pixels"]]
    save("B/imgs/test/class0/0.png")
    score("colour", data="B/imgs")
    assert [list(panel) for panel in curves().values()] == [["barlow", "pixels"], ["colour"]]


def test_scores_of_classifiers_with_other_training_images_are_not_averaged(data, finished):
    shutil.copytree(data, "set")
    score("random", data="set", flags="--protocol knn --arch micro --seed 1")
    shutil.copy("set/val/class0/0.png", "set/train/class0/more.png")
    score("random", data="set", flags="--protocol knn --arch micro --seed 2")
    assert [len(panel) for panel in curves().values()] == [2]


def test_two_projects_with_the_same_paths_are_both_drawn(data, monkeypatch, tmp_path):
    for place, lr in (("A", 0.1), ("B", 0.1)):
        shutil.copytree(data, tmp_path / place / "imgs")
        monkeypatch.chdir(tmp_path / place)
        save("imgs/train/class0/0.png", ord(place))
        score(train(Path("imgs"), "r", f"{QUICK} --n 40 --lr {lr}") / "final.pt", data="imgs")
    (panel,) = curves("../A/runs/probe.csv", "runs/probe.csv").values()
    assert len(panel) == 2


def test_the_legend_says_what_differs_between_methods(data):
    runs = train(data, "a", f"{QUICK} --image-size 16"), train(data, "b", QUICK, "moco")
    score(*(run / "final.pt" for run in runs), data=data)
    assert [*next(iter(curves().values()))] == ["barlow --image-size 16", "moco --image-size 32"]


def test_means_of_other_tasks_are_not_one_curve():
    write_vtab(Path("bundle"), ["cifar", "dtd", "svhn"])
    save("bundle/svhn/test/0.png", 77)
    for tasks in ("cifar dtd", "cifar svhn"):
        score("pixels", data="bundle", flags=f"--protocol knn --image-size 8 --tasks {tasks}")
    assert sum(title.startswith("mean (2 of 19 tasks)") for title in curves()) == 2


def test_random_encoders_of_two_shapes_and_traces_of_two_batches_stay_two(data):
    for patch in (4, 16):
        score("random", data=data, flags=f"--protocol knn --arch micro --patch-size {patch}")
    assert len(read_csv("runs/probe.csv")) == len(*curves().values()) == 2
    for seed, batch in ((1, 4), (2, 8)):
        run = train(data, f"run{seed}", f"{QUICK} --seed {seed}")
        fisher.main([str(run), "--batches", "2", "--batch-size", str(batch)])
    (panel,) = drawn(plot.main(["fisher", "run1", "run2", "--no-published"])).values()
    assert [*panel] == ["barlow, batches of 4", "barlow, batches of 8"]


def command_of(capsys):
    capsys.readouterr()
    plot.main(["verdict", "runs/probe.csv"])
    return (said := capsys.readouterr().out), shlex.split(said.splitlines()[-1])[2:]


def test_an_old_row_is_kept_but_not_taken_for_the_new_weights(data, capsys):
    for flags in ("--lr 0.1", "--lr 0.2 --restart"):
        score(train(data, flags=f"{QUICK} {flags}") / "final.pt", data=data, flags="--shots 2")
    assert [row["replaced"] for row in read_csv("runs/probe.csv")] == ["1", ""]
    assert "--lr 0.1" not in command_of(capsys)[0]


@pytest.mark.parametrize("flags", ["--pool mean", "--seed 3 --patch-size 4"])
def test_the_verdicts_command_is_for_the_encoder_that_was_scored(capsys, flags):
    data = Path("set")
    for i in range(80):  # a verdict needs classes that an untrained encoder can tell apart
        save(data / ("train", "test")[i % 4 > 1] / "ab"[i % 2] / f"{i}.png", 170 * (i % 2) + i)
    typed = f"random --data {data} --arch micro --image-size 16 {flags}".split()
    probe.main([*typed, "--shots", "2"])
    probe.main([*typed, "--predict", str(data / "test"), "--out", "expected.csv"])
    probe.main([str(data / "test") if w == "NEW_IMAGES" else w for w in command_of(capsys)[1]])
    assert read_csv("labels.csv") == read_csv("expected.csv")


def test_a_bundle_gets_a_verdict_for_each_task(capsys):
    score("colour", data=write_vtab(Path("bundle"), ["cifar", "dtd"]), flags="--shots 2")
    assert command_of(capsys)[0].count("Use colour") == 2


@pytest.mark.parametrize(
    ("change", "is_marked"),
    [({}, True), ({"test_images": 40}, False), ({"arch": "small"}, False)]
    + [({"flags": "--data shapes"}, False), ({"protocol": "linear"}, False)],
)
def test_published_values_and_best_come_only_beside_the_papers_experiment(change, is_marked):
    row = {"checkpoint": "a/final.pt", "method": "barlow", "n": 1000, "seed": 1, "arch": "tiny"}
    row |= {"task": "cifar10", "protocol": "cifar10-barlow", "test_images": 10_000}
    write_csv(Path("p.csv"), [row | {"best": 61, "last": 50} | change])
    (panel,) = curves("p.csv").values()
    assert ("published: barlow" in panel, panel["barlow"][1000] == 61) == (is_marked, is_marked)


def test_a_run_on_other_images_is_worth_none_of_barlows():
    write_csv(Path("run/log.csv"), [{"step": 1, "epoch": 1, "phase": "stable", "knn": 12}])
    about = {"method": "barlow", "flags": "--data shapes", "config": {"n": 1000, "seed": 1}}
    Path("run/run.json").write_text(json.dumps(about))
    assert drawn(plot.main(["peaks", "run"])) == {"kNN": {"barlow": {1000: 12}}}
    assert "published: barlow" not in drawn(plot.main(["overtraining", "run"]))["knn"]


def test_a_run_inside_its_own_data_is_not_read_as_data(data):
    images = Path(shutil.copytree(data / "train", "set"))
    save(train(images, "set/runs/a", QUICK) / "figure.png")
    assert load("set")["train"].classes == sorted(path.name for path in (data / "train").iterdir())
