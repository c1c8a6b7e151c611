"""Every target of run_all.sh at toy size, through to the values in its figure."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import ROOT, drawn, read_csv, run_command, run_script, write_vtab

import common
import plot
from small_data_ssl.figures.points import MARKS
from small_data_ssl.images import sources
from small_data_ssl.scoring import methods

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
    score = "last" if target in ("fisher", "deficits", "layers", "distillation") else "best"
    inputs = map(str, [*table, *sorted(Path("my runs").glob("*_seed?"))])
    lines = drawn(plot.main([target, *inputs, "--score", score]))
    assert (out / f"{target}.png").exists()
    for title, panel in lines.items():
        assert title in done.stdout
        assert all(
            f"{y:.4g}" in done.stdout
            for s in panel
            if not s.endswith(MARKS)
            for y in panel[s].values()
        )
    return table and read_csv(table[0]), lines


def score(rows, run, column="best", **others):
    found = [r for r in rows if run in r["checkpoint"] and others.items() <= r.items()]
    assert found
    return pytest.approx(sum(float(row[column]) for row in found) / len(found))


def logged(run, column):
    log = read_csv(f"my runs/{run}/log.csv")
    return {
        int(r["epoch"]): float(r[column]) for r in log if r[column] and r["phase"] != "cooldown"
    }


def config(run):
    return torch.load(f"my runs/{run}/final.pt")["config"]


def test_curves(settings):
    changes = {"SIZES": "8 16", "SEEDS": "1 2", "METHODS": "barlow mae"}
    rows, lines = experiment("curves", settings, **changes, FLAGS=f"{TOY} --image-size 16")
    for task, protocol in (("cifar10", "cifar10-barlow"), ("mean_partial_2_of_19", "vtab")):
        panel, own = lines[f"{task}, {protocol}+epochs=2"], {"task": task}
        own["protocol"] = f"{protocol}+epochs=2"
        for method in ("barlow", "mae"):
            assert panel[method] == {n: score(rows, f"{method}_n{n}_", **own) for n in (8, 16)}
        assert panel["random"][0] == score(rows, "random", **own)
    fair = "cifar10-barlow+epochs=2+standardized"
    assert lines[f"cifar10, {fair}"]["mae"][8] == score(rows, "mae_n8_", protocol=fair)
    assert [row["n"] for row in rows if row["n"] != "0"] == sorted(
        (r["n"] for r in rows if r["n"] != "0"), key=int
    )


def test_lr(settings):
    _, lines = experiment("lr", settings)
    for name in ("1e-4", "1.5e-3"):
        knn, rank = (logged(f"barlow-lr{name}_n8_seed1", c) for c in ("knn", "effective_rank"))
        best = torch.load(f"my runs/barlow-lr{name}_n8_seed1/best.pt")["epoch"]
        assert lines["kNN at the selected checkpoint"]["barlow"][float(name)] == knn[best]
        assert lines["effective rank at the budget's end"]["barlow"][float(name)] == rank[2]
    assert lines["kNN at the selected checkpoint"]["published: barlow"][1.5e-3] == 3.9


def test_overtraining(settings):
    _, lines = experiment("overtraining", settings)
    for column in ("knn", "effective_rank"):
        assert lines[column]["barlow"] == logged("barlow_n8_seed1", column)


def test_selection(settings):
    rows, lines = experiment("selection", settings)
    usual, other = (
        score(rows, f, task="mean_partial_2_of_19") for f in ("final.pt", "final_monitor.pt")
    )
    gain = other.expected - usual.expected
    assert lines["gain from selecting on mean_partial_2_of_19"]["barlow"] == {
        8: pytest.approx(gain)
    }
    knn = logged("barlow-two-monitors_n8_seed1", "knn")
    assert lines["the two monitors at n=8"]["knn"][1] == pytest.approx(
        100 * knn[1] / max(knn.values())
    )


@pytest.mark.parametrize(
    ("target", "run", "series", "setting"),
    [
        ("bottleneck", "depth1", "--predictor-depth 1", {"predictor_depth": 1}),
        ("small", "depth1-small", "--predictor-depth 1", {"predictor_depth": 1}),
        (
            "augmentation",
            "depth6-augmented",
            "--jitter 0.25 --blur",
            {"jitter": 0.25, "blur": True},
        ),
        ("early-stopping", "depth1-early", "--patience 50 --predictor-depth 1", {"patience": 50}),
    ],
)
def test_ijepas_curves(settings, target, run, series, setting):
    rows, lines = experiment(target, settings, FLAGS=f"{IJEPA} --predictor-width 8")
    assert lines[CIFAR][f"ijepa {series}"] == {8: score(rows, f"{run}_n8")}
    assert config(f"ijepa-{run}_n8_seed1").items() >= {"masks": "official", **setting}.items()


def test_predictor(settings):
    rows, lines = experiment("predictor", settings, FLAGS=f"{IJEPA} --epochs 1 --save-every 0")
    assert lines[CIFAR]["ijepa"] == {d: score(rows, f"depth{d}_") for d in (1, 2, 3, 6)}
    wide = {d: score(rows, f"depth{d}-wide") for d in (1, 6)}
    assert lines[CIFAR]["ijepa --predictor-width 384"] == wide


@pytest.mark.parametrize(
    ("target", "series", "epochs"),
    [("snapshots", "ijepa", 2), ("updates", "ijepa --predictor-depth 1", 3)],
)
def test_ijepas_snapshots(settings, target, series, epochs):
    rows, lines = experiment(target, settings, FLAGS=f"{IJEPA} --predictor-width 8", STEPS="3")
    assert lines[CIFAR][series] == {
        e: score(rows, "depth1", epoch=str(e)) for e in range(epochs + 1)
    }


def test_diagnostics(settings):
    _, lines = experiment("diagnostics", settings, FLAGS=f"{IJEPA} --predictor-width 8")
    assert len(lines) == 7
    for column, panel in lines.items():
        assert panel["ijepa"] == logged("ijepa-depth6-monitored_n8_seed1", column)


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


def test_deficits(settings):
    changes = {
        "DEFICITS": "0:1 2:1",
        "PROTOCOL": "linear",
        "OOD": "my data/vtab/cifar:my data/vtab/eurosat",
    }
    rows, lines = experiment("deficits", settings, **CRITICAL, **changes)
    for task in ("cifar10", "cifar", "eurosat"):
        last = {row["deficit"]: float(row["last"]) for row in rows if row["task"] == task}
        expected = {start: pytest.approx(last[""] - last[f"'{start}:1"]) for start in (0, 2)}
        assert lines[f"{task}, linear+epochs=2"]["simclr, 1 epochs of noise"] == expected


def test_layers(settings):
    rows, lines = experiment("layers", settings, **CRITICAL)
    for series, file in (("final", "final.pt"), ("selected", "epoch_")):
        expected = {
            i: score(rows, file, "last", task="cifar10", layer=str(i)) for i in (1, 2, 3, 4)
        }
        assert lines["cifar10, linear+epochs=2"][f"simclr, {series}"] == expected


def test_distillation(settings):
    rows, lines = experiment("distillation", settings, **CRITICAL)
    values = [float(row["last"]) for row in rows if row["task"] == "cifar10"]
    names = ("final", "selected", "distilled", "distilled\nweight=0.0")
    assert lines["cifar10, fine-tuned+epochs=2"]["simclr"] == dict(zip(names, values, strict=True))


def finish(target, settings):
    for job in run_all(settings, "jobs", target).stdout.splitlines():
        run_command(job)
    done = run_all(settings, target)
    assert done.returncode == 0 and "[1/" not in done.stderr, done.stderr
    return done


def test_periods_draws_the_four_claims_with_a_constant_rate_control(settings):
    finish(
        "periods", settings | CRITICAL | {"METHODS": "vicreg", "DEFICITS": "0:1", "CLOSURE": "2"}
    )
    for final, is_constant in (("0", False), ("1e-3", True)):
        rates = logged(f"vicreg-cosine-to{final}-deficit0-1_n8_seed1", "lr")
        assert (set(rates.values()) == {1e-3}) == is_constant
    table, run = "my runs/periods/probe.csv", "vicreg-cosine-to0_n8_seed1"
    rows = [row for row in read_csv(table) if row["task"] == "eurosat"]
    lines = drawn(plot.main(["periods", table, f"my runs/{run}", "--score", "last"]))
    traces = {int(r["epoch"]): float(r["trace"]) for r in read_csv(f"my runs/{run}/fisher.csv")}
    assert lines["1. Fisher trace: vicreg"]["vicreg"] == traces
    cosine, constant = (float(row["sensitivity"]) for row in rows if row["deficit"])
    lost = [{"0\ncosine": cosine}, {"0\nconstant": constant}]
    assert list(lines["2. Deficit: eurosat"].values()) == lost
    last = [float(row["last"]) for row in rows if run in row["checkpoint"]]
    assert lines["3. Linear probe: eurosat"]["vicreg"] == dict(zip((4, 0, 2), last, strict=False))
    starts = ("final", "distilled", "distilled\nrelative")
    assert lines["4. Fine-tuning: eurosat"]["vicreg"] == dict(zip(starts, last[3:], strict=True))
    assert sum("lr=0.002" in row["protocol"] for row in rows) == 3  # only the term differs


@pytest.mark.slow
def test_course_runs_every_exercise_and_redraws_every_picture(settings):
    flags = "--device cpu --image-size 16 --eval-every 24 --save-every 12"
    settings |= {"FLAGS": flags, "PICTURES": "img"}
    assert "--redundancy-weight 0" in finish("course", settings).stdout
    assert set(os.listdir("img")) == set(os.listdir(ROOT / "docs/img"))


def small_curves(target, settings):
    """The rows and the one panel of a target that has its own recipes, after it ran at toy size."""
    settings |= {"SIZES": "8 16", "FLAGS": "--epochs 2 --save-every 1 --device cpu"}
    settings["FISHER_FLAGS"] = "--batches 2"
    finish(target, settings)
    table = f"my runs/{target}/probe.csv"
    assert Path(table).with_name("curves.png").exists()
    (panel,) = drawn(plot.main(["curves", table, "--score", "last"])).values()
    return read_csv(table), panel


def test_laptop(settings):
    rows, panel = small_curves("laptop", settings | {"METHODS": "mae frugal", "SEEDS": "1 2"})
    for method in ("mae", "frugal"):
        final = {n: score(rows, f"{method}_n{n}_", "last", epoch="2") for n in (8, 16)}
        assert panel[method] == final
        assert panel[f"{method}, untrained"][0] == score(rows, method, "last", epoch="0")
    assert panel["pixels"][0] == score(rows, "pixels", "last")
    assert {row["protocol"] for row in rows} == {"linear-10k+epochs=2+standardized"}


def test_laptop_gives_every_run_one_network_and_equal_epochs_and_starts_small():
    configs = []
    for job in run_all({"PYTHON": sys.executable}, "jobs", "laptop").stdout.splitlines():
        _, path, *flags = shlex.split(job.split(" && ")[1])
        configs.append(common.parse(methods.import_script(Path(path)).Config, flags))
    sizes = [cfg.n for cfg in configs]
    assert len({(c.arch, c.image_size, c.patch_size, c.epochs) for c in configs}) == 1
    assert sizes == sorted(sizes) and sizes[-1] >= 64 * sizes[0] and sizes.count(sizes[0]) == 12


def test_demo(settings, monkeypatch):
    monkeypatch.setattr(sources, "SHAPES", {"train": 100, "val": 20, "test": 20})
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
    assert "leaving out the pretrained baseline" in done.stderr and "minutes" in done.stderr
    rows = read_csv("my runs/own/probe.csv")
    expected = {("colour", "0", "0"), *(("frugal", "10", e) for e in "01"), ("frugal", "40", "1")}
    assert {(row["method"], row["n"], row["epoch"]) for row in rows} == expected
    assert {(row["shots"], row["test_images"]) for row in rows} == {("10", "40")}
    log = read_csv("my runs/own/frugal_n40_seed42/log.csv")
    assert not any(row["knn"] for row in log) and Path("my runs/own/curves.png").exists()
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
    file.write('{"method": "barlow", "config": {"n": 8}}')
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

    for name in ("run_all.sh", "barlow.py", "small_data_ssl"):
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


def test_a_released_mark_still_counts_and_only_later_commands_remain(settings):
    """The first release named a mark for the cksum of the job's line, as bash's %q quotes it."""
    line = """
        q() { printf ' %q' "$@"; }
        run="$OUT/barlow-two-monitors_n8_seed1"
        line="$(printf %q "$PYTHON")$(q "$0/barlow.py" --data "$DATA" --seed 1 --n 8)"
        line="$line$(q --save-every 0 --monitor "$VTAB") $FLAGS$(q --out "$run")"
        mkdir -p "$OUT/selection/jobs" "$run"
        touch "$OUT/selection/jobs/${run##*/}.$(printf %s "$line" | cksum | cut -d' ' -f1).done"
    """
    settings["OUT"] = "my runs, (all)"
    subprocess.run(["bash", "-c", line, ROOT], env=os.environ | settings, check=True)
    (job,) = run_all(settings, "jobs", "selection").stdout.splitlines()
    assert "probe.py" in job and "barlow.py" not in job


def test_with_no_argument_it_plans_144_runs_and_sends_a_cpu_to_the_laptop_curves():
    settings = {"PYTHON": sys.executable}
    done = run_all(settings)
    assert done.returncode and all(x in done.stderr for x in ("144 runs", "GB", "days", "laptop"))
    sizes = [
        int(job.split("--n ")[1].split()[0])
        for job in run_all(settings, "jobs").stdout.splitlines()
    ]
    assert sizes == sorted(sizes) and (len(sizes), sizes[0], sizes[-1]) == (144, 1000, 100_000)
    for wrong, cause in (({"METHODS": "byol"}, "no script byol.py"), ({"SIZES": "1k"}, "not '1k'")):
        assert cause in run_all(settings | wrong).stderr


def test_the_papers_own_settings_build_and_give_a_loss():
    """At full size, on the meta device: shapes without arithmetic."""
    settings = {"PYTHON": sys.executable, "SCALE": "paper", "SEEDS": "1", "DATA": "imagenet"}
    archs = []
    for job in run_all(settings, "jobs", "layers").stdout.splitlines():
        _, path, *flags = shlex.split(job.split(" && ")[1])
        script = methods.import_script(Path(path))
        cfg = common.parse(script.Config, flags)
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
