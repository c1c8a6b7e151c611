"""Each target's plan; one target of each paper, and ours, at toy size; and the runner."""

import ast
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from glob import glob
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, drawn, read_csv, run_command, run_script, save, write_vtab

import common
import fisher
import plot
import probe
from experiments import __main__ as experiments, forecast, runner
from experiments.plan import Job
from small_data_ssl import cli, data as datasets, scripts
from small_data_ssl.tables import write_csv

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

TOY = "--arch micro --image-size 8 --batch-size 8 --epochs 2 --warmup-steps 1 --eval-every 1"
TOY += " --min-cooldown-steps 1 --device cpu --precision fp32"
# The official sampler needs the 8 x 8 grid.
IJEPA = f"{TOY} --image-size 16 --patch-size 2 --save-every 1"
CIFAR = "cifar10, cifar10-ijepa+epochs=2"


@pytest.fixture
def settings(data):
    Path("my data").mkdir()
    (Path("my data") / "cifar10").symlink_to(data)
    paths = {"DATA": "my data/cifar10", "CIFAR": "my data/cifar10", "OUT": "my runs"}
    paths["VTAB"] = str(write_vtab(Path("my data/vtab"), ["cifar", "eurosat"]))
    toy = {"SIZES": "8", "SEEDS": "1", "FLAGS": TOY, "PROBE_FLAGS": "--epochs 2"}
    return paths | toy | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}


@pytest.fixture
def planned(monkeypatch, capsys):
    """A target's printed jobs, each as the Config that every one of its commands would get."""

    def parsed(step):
        _, path, *flags = shlex.split(step)
        if tool := {"probe": probe, "fisher": fisher, "plot": plot}.get(Path(path).stem):
            return cli.parse(tool.Config, flags, "")
        return common.parse(load(Path(path)).Config, flags)

    def jobs(*target, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        capsys.readouterr()
        experiments.main(["jobs", *target])
        lines = capsys.readouterr().out.splitlines()
        return [[*map(parsed, line.split(" && ")[1:-1])] for line in lines]

    load = functools.cache(scripts.load)
    return jobs


@pytest.mark.parametrize("target", experiments.TARGETS)
def test_every_command_of_a_plan_parses_and_scores_its_own_run(planned, target):
    jobs = planned(target)
    assert len({job[0].out for job in jobs}) == len(jobs) > 0
    jobs = [job["sprint" in target :] for job in jobs]  # its first run is the teacher
    probes = [(job[0], cfg) for job in jobs for cfg in job if isinstance(cfg, probe.Config)]
    probes = [(run, cfg) for run, cfg in probes if "teacher" not in cfg.checkpoints[0]]
    scored = ((Path(cfg.checkpoints[0]), Path(run.out)) for run, cfg in probes)
    assert all(file.parent == folder or file.name == "patches" for file, folder in scored)


def test_curves_finishes_a_seed_before_the_next(planned):
    places = [(job[0].seed, job[0].n) for job in planned("curves", METHODS="barlow")]
    assert places == sorted(places) and len({seed for seed, _ in places}) == 3


@pytest.mark.parametrize("target", ["laptop", "demo", "own"])
def test_our_curves_give_every_size_one_network_and_equal_updates(planned, data, target):
    arguments = [target, str(data)] if target == "own" else [target]
    runs = [job[0] for job in planned(*arguments, PRETRAINED="", FLAGS="--device cpu")]
    (shared,) = {(c.arch, c.image_size, c.patch_size, c.steps, c.eval_steps) for c in runs}
    assert all(shared) and [c.n for c in runs] == sorted(c.n for c in runs) != [runs[0].n]
    assert {job[0].steps for job in planned(*arguments, STEPS="77")} == {77}
    budgets = {(job[0].steps, job[0].epochs) for job in planned(*arguments, FLAGS="--epochs 3")}
    assert budgets == {(None, 3)}


def test_laptop_scores_vtab_only_if_it_is_given(planned):
    assert {cfg.data for job in planned("laptop") for cfg in job[1:]} == {"cifar10"}
    assert all(job[-1].data == "bundle" for job in planned("laptop", VTAB="bundle"))


def test_variables_reach_their_commands_as_they_are(planned):
    data, flags = "my $data; (all)", "--label-column 'cell type'"
    variables = {"DATA": data, "OOD": "a:b c", "FLAGS": flags, "FISHER_FLAGS": "--batches 3"}
    run, _, traces, *probes = planned("fisher", PROBE_FLAGS="--epochs 2", **variables)[0]
    assert (run.data, run.label_column, traces.batches) == (data, "cell type", 3)
    assert [(cfg.data, cfg.epochs) for cfg in probes] == [(data, 2), ("a", 2), ("b c", 2)]


def run_all(settings, *arguments):
    command = ["bash", ROOT / "run_all.sh", *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def experiment(target, settings, **changes):
    """Runs the printed jobs in this process, which saves importing torch for each. Returns the
    probes' rows, and the figure's lines, which the script itself must print the same table for."""
    settings |= changes
    listed = run_all(settings, "jobs", target)
    assert listed.returncode == 0, listed.stderr
    for job in listed.stdout.splitlines():
        run_command(job)
    done, out = run_all(settings, target), Path("my runs", target)
    assert done.returncode == 0 and "[1/" not in done.stderr, done.stderr
    table = [out / "probe.csv"] * (out / "probe.csv").exists()
    inputs = map(str, [*table, *sorted(Path("my runs").glob("*_seed?"))])
    lines = drawn(plot.main([target, *inputs]))
    assert (out / f"{target}.png").exists()
    for title, panel in lines.items() if target != "fisher" else ():  # it prints another table
        assert title in done.stdout
        assert all(
            f"{y:.4g}" in done.stdout
            for s in panel
            if "closure" not in s and "levels off" not in s
            for y in panel[s].values()
        )
    return table and read_csv(table[0]), lines


def score(rows, run, column="last", **others):
    found = [r for r in rows if run in r["checkpoint"] and others.items() <= r.items()]
    assert found
    return pytest.approx(sum(float(row[column]) for row in found) / len(found))


def config(run):
    return torch.load(f"my runs/{run}/final.pt")["config"]


def test_curves(settings):
    changes = {"SIZES": "8 16", "METHODS": "barlow mae"}
    rows, lines = experiment("curves", settings, **changes, FLAGS=f"{TOY} --image-size 16")
    for task, title, protocol in (
        ("cifar10", "cifar10", "cifar10-barlow"),
        ("mean_partial_2_of_19", "mean (2 of 19 tasks)", "vtab"),
    ):
        panel, own = lines[f"{title}, {protocol}+epochs=2"], {"task": task}
        own["protocol"] = f"{protocol}+epochs=2"
        for method in ("barlow", "mae"):
            assert panel[method] == {n: score(rows, f"{method}_n{n}_", **own) for n in (8, 16)}
        assert panel["random"][0] == score(rows, "random", **own)
    fair = "cifar10-barlow+epochs=2+standardized"
    assert lines[f"cifar10, {fair}"]["mae"][8] == score(rows, "mae_n8_", protocol=fair)
    assert [row["n"] for row in rows if row["n"] != "0"] == sorted(
        (r["n"] for r in rows if r["n"] != "0"), key=int
    )


def test_bottleneck(settings):
    rows, lines = experiment("bottleneck", settings, FLAGS=f"{IJEPA} --predictor-width 8")
    assert lines[CIFAR]["ijepa --predictor-depth 1"] == {8: score(rows, "depth1_n8")}
    assert config("ijepa-depth1_n8_seed1")["predictor_depth"] == 1


CRITICAL = {"METHODS": "simclr", "FLAGS": f"{TOY} --epochs 4 --save-every 1 --eval-every 0"}
CRITICAL["FISHER_FLAGS"] = "--batches 2 --drop 0 --tolerance inf --patience 1"  # closes at the peak
RUN = "simclr-cosine_n8_seed1"


def test_fisher(settings):
    rows, lines = experiment("fisher", settings, **CRITICAL)
    traces = read_csv(f"my runs/{RUN}/fisher.csv")
    panel = lines["Fisher trace, batch estimator"]
    assert panel["simclr"] == {int(row["epoch"]): float(row["trace"]) for row in traces}
    (level,) = (row for row in traces if row["levels_off"] == "1")
    mark = "closure" if level["closure"] == "1" else "levels off with no hump"
    assert list(panel[f"simclr, {mark}"]) == [int(level["epoch"])]
    for task in ("cifar10", "eurosat"):
        expected = {e: score(rows, RUN, "last", task=task, epoch=str(e)) for e in range(5)}
        assert lines[f"{task}, finetune+epochs=2"]["simclr"] == expected


def test_fisher_covers_several_sizes_by_steps_and_keeps_an_earlier_call(settings):
    settings |= CRITICAL | {"FLAGS": f"{TOY} --steps 4 --save-steps 1 --eval-every 0"}
    for size in ("8", "16"):
        said = finish("fisher", settings | {"SIZES": size}).stdout
    rows = read_csv("my runs/fisher/probe.csv")
    assert len(said.splitlines()) == 3 + 2 * 2  # two runs, on two tasks
    for run in (RUN, "simclr-cosine_n16_seed1"):
        name = Path("my runs", run, "selected.txt").read_text()
        (row,) = (
            r for r in rows if r["checkpoint"].endswith(f"{run}/{name}") and r["task"] == "eurosat"
        )
        assert re.search(rf"{run} +eurosat +{row['last']} \(step {row['step']}\)", said)


def finish(target, settings):
    for job in run_all(settings, "jobs", target).stdout.splitlines():
        run_command(job)
    done = run_all(settings, target)
    assert done.returncode == 0 and "[1/" not in done.stderr, done.stderr
    return done


@pytest.mark.slow
def test_course_runs_every_exercise_and_redraws_every_picture(settings):
    settings |= {"FLAGS": "--device cpu --image-size 16", "STEPS": "3", "PICTURES": "img"}
    assert "--redundancy-weight 0" in finish("course", settings).stdout
    assert {*glob("*", root_dir="img")} == {*glob("*", root_dir=ROOT / "docs/img")}


def test_course_uses_photographs_unless_it_is_given_shapes(planned):
    for data, labelled in (("", "cifar10"), ("shapes", "shapes")):
        jobs = planned("course", DATA=data)
        assert {(run.data, score.data) for run, score in jobs} == {
            (data or "tiny-imagenet", labelled)
        }


def small_curves(target, settings):
    """The rows and the panels of a target that has its own recipes, after it ran at toy size."""
    settings |= {"SIZES": "8 16", "FLAGS": "--save-every 1 --min-cooldown-steps 0 --device cpu"}
    settings["STEPS"] = "2"
    settings["FISHER_FLAGS"] = "--batches 2"
    finish(target, settings)
    table = f"my runs/{target}/probe.csv"
    assert Path(table).with_name("curves.png").exists()
    return read_csv(table), *drawn(plot.main(["curves", table, "--score", "last"])).values()


def test_laptop(settings):
    rows, panel, *groups = small_curves("laptop", settings | {"METHODS": "mae frugal"})
    assert [group["mae"][8] for group in groups[:2]] == [
        score(rows, "mae_n8_seed1/final", "last", task=task) for task in ("cifar", "eurosat")
    ]
    rows = [row for row in rows if row["task"] == "cifar10"]
    for method in ("mae", "frugal"):
        final = {n: score(rows, f"{method}_n{n}_seed1/final", "last") for n in (8, 16)}
        assert panel[method] == final
        assert panel[f"{method}, untrained"][0] == score(rows, method, "last", epoch="0")
    assert all(panel[name][0] == score(rows, name, "last") for name in ("pixels", "patches"))
    assert {row["protocol"] for row in rows} == {"linear-10k+epochs=2+standardized"}


def test_record(settings):
    settings |= {"SIZES": "8 16", "STEPS": "2", "FLAGS": "--device cpu --image-size 16"}
    table = finish("record", settings).stdout
    rows, parts = (read_csv(f"my runs/record/{name}.csv") for name in ("probe", "parts"))
    assert [(r["method"], r["n"], r["pool"]) for r in rows + parts] == [
        *[("frugal", "8", "mirror")] * 2,
        ("patches", "0", "mean"),
        ("frugal", "16", "mirror"),
        *[("frugal", "8", "mean")] * 2,
        ("frugal", "8", "pca"),
        ("frugal", "8", "grid"),
    ]
    assert "frugal, untrained" in table and Path("my runs/record/curves.png").exists()


@pytest.mark.parametrize(("target", "teacher"), [("sprint", "conv"), ("sprint-long", "conv-wide")])
def test_sprint(settings, target, teacher):
    settings |= {"SIZES": "8 16", "STEPS": "2", "FLAGS": "--device cpu --image-size 16", "VTAB": ""}
    finish(target, settings)
    rows = read_csv(f"my runs/{target}/probe.csv")
    assert [(r["method"], r["arch"], r["n"], r["pool"]) for r in rows] == [
        ("student", "tiny", n, "mean") for n in ("8", "16")
    ]
    (panel,) = drawn(plot.main(["curves", f"my runs/{target}/probe.csv"])).values()
    assert [*panel["student"]] == [8, 16] and Path(f"my runs/{target}/curves.png").exists()
    assert len(torch.load(f"my runs/{target}/student_n8_seed1/final.pt")["seen"]) == 8
    assert {row["arch"] for row in read_csv(f"my runs/{target}/parts.csv")} == {teacher}


@pytest.mark.slow
def test_demo(settings, monkeypatch):
    monkeypatch.setattr(datasets, "SHAPES", {"train": 100, "val": 20, "test": 20})
    rows, panel = small_curves("demo", settings)
    for method in ("barlow", "moco", "dino", "mae", "ijepa"):
        final = {n: score(rows, f"{method}_n{n}_seed1/final", "last") for n in (8, 16)}
        assert panel[method] == final
    assert len(list(Path("my runs/demo").glob("*.png"))) == 4 + 5 + 4


def own(settings, path, **changes):
    settings |= {"SIZES": "", "SEEDS": "", "PROBE_FLAGS": "", "FLAGS": "--epochs 1 --device cpu"}
    settings |= {"PRETRAINED": "", **changes}
    listed = run_all(settings, "jobs", "own", path)
    assert listed.returncode == 0, listed.stderr
    for job in listed.stdout.splitlines():
        run_command(job)
    done = run_all(settings, "own", path)
    assert done.returncode == 0 and "[1/" not in done.stderr, done.stderr
    return done


@pytest.mark.slow
def test_own_goes_from_a_table_of_images_to_a_command_that_labels_more(settings, data):
    shutil.copytree(data, "my set")
    names = [path.relative_to("my set").as_posix() for path in Path("my set").rglob("*.png")]
    lines = [f"{name},{name.split('/')[1]},{i % 2}" for i, name in enumerate(names)]
    Path("my set/meta.csv").write_text("\n".join(["file,cell type,site", *lines]))
    flags = "--epochs 1 --device cpu --label-column 'cell type'"
    done = own(settings, "my set", FLAGS=flags, PRETRAINED="no_such_model")
    assert "leaving out the pretrained baseline" in done.stderr
    rows = read_csv("my runs/own/probe.csv")
    expected = {("colour", "0", "0"), ("patches", "0", "0"), ("frugal", "40", "1")}
    expected |= {("frugal", "10", epoch) for epoch in "01"}
    assert {(row["method"], row["n"], row["epoch"]) for row in rows} == expected
    assert {(row["shots"], row["test_images"]) for row in rows} == {("10", "40")}
    assert Path("my runs/own/curves.png").exists()
    _, script, *words = shlex.split(
        done.stdout.splitlines()[-1].replace("NEW_IMAGES", "'my set/test'")
    )
    run_script(ROOT / script, words)
    assert len(read_csv("labels.csv")) == 40
    assert "set OUT to another folder" in run_all(settings, "own", str(data / "val")).stderr


@pytest.mark.slow
def test_own_without_labels_exports_features_and_says_what_labels_would_add(settings, data):
    assert "With no labels" in own(settings, str(data / "train/class0")).stdout
    assert {"features.npz", "neighbours.png"} <= set(os.listdir("my runs/own"))


STAND_IN = """
import os, sys, time
seed = sys.argv[sys.argv.index("--seed") + 1]
with open("calls", "a") as calls:
    print(seed, os.getpid(), file=calls)
time.sleep(int(os.getenv("WAIT", "0")))
os.makedirs(run := sys.argv[-1], exist_ok=True)
with open(f"{run}/run.json", "w") as file:
    file.write('{"method": "barlow", "config": {"n": 8, "seed": 1}}')
with open(f"{run}/log.csv", "w") as file:
    file.write("step,epoch,phase,knn\\n1,1,stable,5")
sys.exit(seed == os.getenv("BAD") and "error: a bad seed")
"""


@pytest.fixture
def calls():
    """The user's own barlow.py comes first, and this one only notes its seed and its process."""
    Path("barlow.py").write_text(STAND_IN)
    Path("calls").touch()
    return lambda: sorted(line.split() for line in Path("calls").read_text().splitlines())


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_failed_job_stops_no_other_and_is_tried_again(settings, calls, workers):
    settings |= {"SEEDS": "1 2", "BAD": "1", "WORKERS": workers}
    first = run_all(settings, "overtraining")
    assert first.returncode and first.stderr.count("failed: ") == 1
    assert all(x in first.stderr for x in ("2 runs", "a bad seed", "failed: barlow_n8_seed1"))
    assert run_all(settings | {"BAD": "0"}, "overtraining").returncode == 0
    assert [seed for seed, _ in calls()] == ["1", "1", "2"]
    assert not run_all(settings, "jobs", "overtraining").stdout


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(("name", "workers"), [("SIGTERM", 1), ("SIGTERM", 2), ("SIGHUP", 2)])
def test_a_signal_to_the_script_alone_stops_every_job(settings, calls, name, workers):
    number, settings = getattr(signal, name), settings | {"SEEDS": "1 2 3", "WAIT": "60"}
    with subprocess.Popen(
        ["bash", ROOT / "run_all.sh", "overtraining"],
        env=os.environ | settings | {"WORKERS": str(workers)},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # the tests may run under nohup
    ) as script:
        while script.poll() is None and len(calls()) < workers:
            time.sleep(0.05)
        script.send_signal(number)
    assert script.returncode == 130 and len(calls()) == workers
    for _, process in calls():
        with pytest.raises(ProcessLookupError):
            os.kill(int(process), 0)
    assert len(run_all(settings, "jobs", "overtraining").stdout.splitlines()) == 3


def test_a_mark_counts_wherever_the_checkout_is_and_only_while_its_outputs_exist(settings):
    def jobs(root):
        command = ["bash", Path(root, "run_all.sh"), "jobs", "selection"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    for name in (
        "run_all.sh",
        "pyproject.toml",
        "barlow.py",
        "common.py",
        "experiments",
        "small_data_ssl",
    ):
        Path("moved").mkdir(exist_ok=True)
        (shutil.copy if "." in name else shutil.copytree)(ROOT / name, Path("moved", name))
    run, table = Path("my runs/barlow-two-monitors_n8_seed1"), Path("my runs/selection/probe.csv")
    for delete in (table.unlink, run.rmdir):
        (job,) = jobs(ROOT)
        run.mkdir(exist_ok=True)
        table.touch()
        run_command(job.rpartition(" && ")[2])
        assert not jobs("moved")
        delete()
    assert jobs(ROOT) == [job]


@pytest.mark.slow
def test_with_no_argument_it_plans_144_runs_and_sends_a_cpu_to_the_laptop_curves():
    settings = {"PYTHON": sys.executable}
    done = run_all(settings)
    assert done.returncode and all(x in done.stderr for x in ("144 runs", "GB", "days", "laptop"))
    for wrong, cause in (({"METHODS": "byol"}, "no script byol.py"), ({"SIZES": "1k"}, "not '1k'")):
        assert cause in run_all(settings | wrong).stderr


def test_the_papers_own_settings_build_and_give_a_loss(planned):
    """At full size, on the meta device: shapes without arithmetic."""
    archs = []
    for cfg, *_ in planned("layers", SCALE="paper", SEEDS="1", DATA="imagenet"):
        script = sys.modules[type(cfg).__module__]
        with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
            model = script.Model(cfg)
            assert model(*model.views(torch.empty(cfg.batch_size, 3, 224, 224))).shape == ()
        archs.append((cfg.arch, cfg.n, cfg.batch_size, cfg.epochs, cfg.schedule))
    names = ("resnet50", "resnet50", "base", "base", "small")
    assert archs == [(arch, None, 1024, 1000, "cosine") for arch in names]


def test_an_extra_runs_as_a_script_with_nothing_installed():
    lookup = [sys.executable, "-c", "import common; print(common.__file__)"]
    found = subprocess.run(lookup, cwd=ROOT / "extras", capture_output=True, text=True).stdout
    assert Path(found.strip()) == ROOT.resolve() / "common.py"
    with pytest.raises(SystemExit, match="gone does not exist"):
        run_script(ROOT / "extras/vicreg.py", ["--data", "gone"])


def test_an_edited_script_or_other_images_make_a_finished_job_unfinished(settings, calls):
    settings["DATA"] = str(shutil.copytree(settings["DATA"], "copy"))

    def finish():
        jobs = run_all(settings, "jobs", "overtraining").stdout
        subprocess.run(["bash", "-c", jobs], check=True)
        return bool(jobs)

    assert finish() and not finish()
    assert not run_all(settings | {"FLAGS": f"{TOY} --restart"}, "jobs", "overtraining").stdout
    Path("barlow.py").write_text(f"# a comment\n{STAND_IN}")
    assert not finish()
    Path("barlow.py").write_text(f"x = 1\n{STAND_IN}")
    assert finish()
    save("copy/train/class0/0.png")
    assert finish() and not finish()


def test_after_the_table_is_deleted_every_size_is_probed_again(settings):
    def finish(sizes):
        jobs = run_all(settings | {"SIZES": sizes}, "jobs", "selection").stdout.splitlines()
        for job, n in zip(jobs, sizes.split()[-len(jobs) :], strict=True):
            Path(f"my runs/barlow-two-monitors_n{n}_seed1").mkdir(exist_ok=True)
            run_command(job.rpartition(" && ")[2])
        table.touch()

    table = Path("my runs/selection/probe.csv")
    finish("8 16")
    table.unlink()
    finish("8")
    (job,) = run_all(settings | {"SIZES": "8 16"}, "jobs", "selection").stdout.splitlines()
    assert "--n 16" in job


@pytest.mark.parametrize("text", ["a\ntouch ran", "a\tb", "./-x", "~", "$(touch ran)'"])
def test_a_path_is_one_argument_in_a_printed_job(settings, calls, text):
    Path("barlow.py").write_text(f"{STAND_IN.partition('seed =')[0]}print(repr(sys.argv))")
    settings |= {"DATA": text, "OUT": text, "HOME": os.path.abspath("home")}
    (job,) = run_all(settings, "jobs", "overtraining").stdout.splitlines()
    given = ast.literal_eval(subprocess.check_output(["bash", "-c", job], text=True))
    path = {"./-x": os.path.abspath("-x"), "~": settings["HOME"]}.get(text, text)
    assert given[1:3] == ["--data", path] and given[-1] == f"{path}/barlow_n8_seed1"
    assert not {"ran", "~"} & set(os.listdir())


def test_own_never_reads_its_results_as_images_and_a_seed_can_be_added(planned, data, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data / "train", "here"))
    before = planned("own", ".", PRETRAINED="", FLAGS="--device cpu")
    save("runs/own/curves.png")
    save(f"{before[0][0].out}/final.pt", format="png")
    after = [job[0] for job in planned("own", ".", SEEDS="42 43 44")]
    assert [run for run in after if run.seed != 44] == [job[0] for job in before]
    with pytest.raises(common.InputError, match="set OUT"):
        planned("own", ".", FLAGS="--device cpu --lr 1")


def test_own_begins_with_the_check_and_scores_what_export_gives(planned, data, monkeypatch):
    monkeypatch.setattr("experiments.own.note", (said := []).append)
    jobs = planned("own", str(data), PRETRAINED="", FLAGS="--device cpu")
    assert {(job[0].arch, job[1].pool) for job in jobs} == {("conv", None)}
    assert "25.0%" in said[0]  # a constant guess among four classes


def test_own_without_labels_gives_each_method_its_own_export(planned, data):
    jobs = planned("own", str(data / "train/class0"), METHODS="mae moco", FLAGS="--device cpu")
    assert len({job[1].export for job in jobs}) == len({job[2].out for job in jobs}) == 2


def test_a_target_goes_on_after_an_interruption_before_its_second_table(settings):
    def jobs():
        variables = settings | {"SIZES": "250 1000"}
        return run_all(variables, "jobs", "record").stdout.splitlines()

    first, second = jobs()
    Path("my runs/record/frugal_n250_seed1").mkdir()
    Path("my runs/record/probe.csv").touch()
    run_command(first.rpartition(" && ")[2])
    assert jobs() == jobs() == [second]


def test_resume_in_flags_reaches_only_the_runs_that_exist(settings):
    Path("my runs/barlow_n8_seed1").mkdir(parents=True)
    Path("my runs/barlow_n8_seed1/last.pt").touch()
    jobs = run_all(settings | {"SEEDS": "1 2", "FLAGS": "--resume"}, "jobs", "overtraining").stdout
    assert ["--resume" in job for job in jobs.splitlines()] == [True, False]


def test_a_printed_job_of_ones_own_script_finds_common(settings):
    Path("barlow.py").write_text("import os; print(os.environ['PYTHONPATH'])")
    (job,) = run_all(settings, "jobs", "overtraining").stdout.splitlines()
    bare = os.environ | {"PYTHONPATH": ""}
    assert subprocess.check_output(["bash", "-c", job], text=True, env=bare).strip() == str(ROOT)


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_tables_images_are_part_of_a_job(suffix):
    Path("set").mkdir()
    Path(f"set/labels{suffix}").write_text('{"file": "1.png", "label": "a"}')
    stamps = set()
    for side in (4, 40):
        save("set/1.png", np.random.randint(256, size=(side, side), dtype="u1"))
        stamps.add(runner.stamp.__wrapped__(f"set/labels{suffix}"))
    assert len(stamps) == 2


def test_the_forecast_follows_the_first_steps():
    config = {"steps": 600, "schedule": "cosine", "min_cooldown_steps": 500}
    rows = [(0, 0), (10, 50), (30, 60)]  # the first ten steps include compiling
    write_csv(Path("a/log.csv"), [{"step": s, "phase": "cosine", "seconds": t} for s, t in rows])
    Path("a/run.json").write_text(json.dumps({"config": config}))
    jobs = [Job(Path("a"), Path("x.py"), [["--steps", steps]]) for steps in ("600", "1800")]
    assert (seconds := forecast.training_seconds(Path("a"))) == 300
    assert "10 minutes" in forecast.for_the_rest([(jobs[0], seconds)], jobs, workers=2)
