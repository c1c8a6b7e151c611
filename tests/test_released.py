"""What users have stored still opens, and what they install is whole.

format1.zip is a folder of images and an unfinished run on them, as format 1 wrote it. So that it
compresses, each tensor repeats its first 37 values. Never regenerate it; add one for a new format.
held_by_place.zip is the same for a folder with no split, from the second release.
released_scripts.zip has the method scripts of the last release, as users copied them.
"""

import ast
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from helpers import (
    METHODS,
    ROOT,
    assert_identical,
    assert_same_run,
    read_csv,
    run_script,
    toy_flags,
    train,
)

import barlow
import common
import fisher
import plot
import probe
from small_data_ssl import checkpoints, scores, scripts
from small_data_ssl.cli import InputError

FLAGS = (
    "--data images --arch micro --image-size 8 --projector-width 8 --batch-size 4 --epochs 4"
    " --warmup-steps 2 --min-cooldown-steps 2 --eval-every 1 --save-every 2 --out run"
)


@pytest.fixture
def stored():
    shutil.unpack_archive(ROOT / "tests/format1.zip")
    return Path("run")


def test_a_format_1_checkpoint_gives_the_features_it_gave(stored):
    encoder = common.load_encoder(checkpoints.load(stored / "epoch_0002.pt"))
    feature = encoder(torch.linspace(-2, 2, 192).view(1, 3, 8, 8))[0, :4]
    assert feature.tolist() == pytest.approx([1.199, -1.2911, 0.5709, -0.1309], abs=1e-3)  # by timm


def test_every_evaluator_reads_a_format_1_run(stored, data):
    scored = read_csv("scores.csv")
    probe.main(["run/epoch_0002.pt", "--data", str(data), "--out", "scores.csv"])
    assert scores.read(Path("scores.csv"))[0].items() >= scored[0].items()
    fisher.main(["run", "--batches", "2"])
    assert [row["epoch"] for row in read_csv("run/fisher.csv")] == ["0", "2"]
    assert len(plot.main(["fisher", "run", "scores.csv", "--no-published"]).axes) == 3


def test_a_run_whose_monitor_used_its_test_images_needs_a_restart(stored):
    with pytest.raises(InputError, match="--restart"):
        barlow.main(common.parse(barlow.Config, [*FLAGS.split(), "--resume"]))
    with pytest.raises(InputError, match="test/"):
        probe.main("run/epoch_0002.pt --data images".split())
    barlow.main(common.parse(barlow.Config, [*FLAGS.split(), "--restart"]))
    probe.main("run/final.pt --data images".split())
    assert Path("run.1/epoch_0002.pt").exists()


def test_an_encoder_loads_from_a_path(stored):
    path = stored / "epoch_0002.pt"
    for given in (path, str(path)):
        weights = common.load_encoder(given).state_dict()
        torch.testing.assert_close(weights, torch.load(path)["encoder"], atol=0, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_users_copy_of_a_released_script_trains_as_ours_does(method, data, finished):
    shutil.unpack_archive(ROOT / "tests/released_scripts.zip")
    if not (script := Path(f"{method.rpartition('.')[2]}.py")).exists():
        pytest.skip("it is newer than the release")
    run_script(script, toy_flags(method, data, "run"))
    assert_same_run(Path("run"), finished(method))
    fisher.main(["run/final.pt", "--batches", "2"])


def test_a_frugal_run_of_the_first_release_opens_and_goes_on(data, finished):
    """Its files lack the flags that came later, and --pool and --mix had no part in it."""
    flags = "--pool cls --mix 0 --seed 1 --min-cooldown-steps 1 --epochs"
    run = train(data, "run", f"{flags} 1", "extras.frugal")
    for path in run.glob("*.pt"):
        saved = torch.load(path)
        for key in ("monitored", "rising", "code", "source", "seen", "earlier_code", "trained_on"):
            del saved[key]
        later = ("pool", "mix", "mild", "init", "bands", "eval_steps")
        saved["config"] = {name: x for name, x in saved["config"].items() if name not in later}
        torch.save(saved | {"flags": ""}, path)
    model, cfg = scripts.rebuild(saved := checkpoints.load(run / "final.pt"))
    assert (model.encoder.pool, cfg.mix) == ("cls", 0) and "--pool cls" in saved["flags"]
    with pytest.raises(InputError, match="made with --pool cls, not mean; --mix 0.0, not 0.7"):
        train(data, "run", "--seed 1 --min-cooldown-steps 1", "extras.frugal")
    train(data, "run", "--seed 1 --min-cooldown-steps 1 --epochs 1 --resume", "extras.frugal")
    assert torch.load("run/last.pt")["earlier_code"] == [""]
    runs = [train(data, out, f"{flags} 2", "extras.frugal") for out in ("run", "unbroken")]
    assert_identical(*(torch.load(run / "final.pt")["model"] for run in runs))


def test_a_frugal_run_with_flags_that_are_gone_opens_and_goes_on(data, finished):
    run = shutil.copytree(finished("extras.frugal"), Path("run"))
    final = torch.load(run / "final.pt")["model"]
    for path in run.glob("*.pt"):
        saved = torch.load(path)
        torch.save(saved | {"config": saved["config"] | {"mimetic": True, "sincos": True}}, path)
    shutil.copy("run/stable.pt", "run/last.pt")
    train(data, "run", "--resume", "extras.frugal")
    assert_identical(torch.load("run/final.pt")["model"], final)
    assert scripts.rebuild(checkpoints.load("run/epoch_0002.pt"))[1].mix == 0.7


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_probes_and_runs_the_demo(source, data, monkeypatch):
    pytest.importorskip("hatchling")
    others = shutil.ignore_patterns(".*", "__pycache__", "runs", "data", "results")
    copy, site = (
        shutil.copytree(ROOT, Path("copy").resolve(), ignore=others),
        Path("site").resolve(),
    )
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, copy, path="")
        (address,) = Path().glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in ("init -q", "add .", "commit -q --no-gpg-sign -m all"):
            subprocess.run([*git, *words.split()], check=True)
        address = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, address, path="")
    assert str(site) in python("-c", "import common; print(common.__file__)", path=site)
    Path("augment.py").write_text("raise SystemExit('a file of the user was imported')")
    python("-m", "extras.vicreg", *toy_flags("extras.vicreg", data, "run"), path=site)
    python("-m", "probe", "run/final.pt", "--data", data, "--epochs", "1", path=site)
    assert read_csv("runs/probe.csv")[0]["method"] == "vicreg"
    small = {"METHODS": "frugal", "SIZES": "50", "STEPS": "2", "FLAGS": "--patch-size 16"}
    for name, value in small.items():
        monkeypatch.setenv(name, value)
    assert "frugal" in python("-m", "experiments", "demo", path=site)
    assert Path("runs/demo/curves.png").exists()


FLOORS = [  # a file imports from its own package and from the floors below
    ["experiments"],
    ["plot", "prepare", "probe", "fisher", *METHODS],
    ["common", "extras.common"],
    ["small_data_ssl.own.verdict"],
    ["small_data_ssl.figures"],
    ["small_data_ssl"],
]


def imports(path):
    tree = ast.parse(path.read_bytes())
    for node in tree.body if path.name == "data.py" else ast.walk(tree):  # own/ only for a path
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)


def test_imports_go_down_and_never_in_a_circle():
    def floor(name):
        return next(i for i, f in enumerate(FLOORS) for x in f if f"{name}.".startswith(f"{x}."))

    paths = [*ROOT.glob("*.py"), *ROOT.glob("ex*/*.py"), *ROOT.glob("small_data_ssl/**/*.py")]
    modules = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in paths}
    modules.pop("extras.__init__")
    graph = {}
    for module, path in modules.items():
        names = [name if name in modules else name.rpartition(".")[0] for name in imports(path)]
        graph[module] = {name for name in names if name in modules}
        for name in graph[module]:
            is_beside = floor(name) == floor(module) and "." in module and "." in name
            assert floor(name) > floor(module) or is_beside, f"{module} imports {name}"
    assert {"common", "small_data_ssl.scores"} <= graph["probe"]
    TopologicalSorter(graph).prepare()  # raises on a circle


@pytest.mark.slow
def test_the_core_works_without_the_additions():
    others = ".*", "__pycache__", "runs", "data", "results", "tests", "docs", "benchmarks"
    additions = "own", "figures", "experiments", "extras"
    core = shutil.copytree(
        ROOT, Path("core").resolve(), ignore=shutil.ignore_patterns(*others, *additions)
    )
    code = f"""if True:
        import sys
        sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in repr(x)]
        sys.path[:] = [x for x in sys.path if x != {str(ROOT)!r}]
        import barlow, common, dino, fisher, ijepa, mae, moco, probe
        common.data.SHAPES.update(train=40, val=20, test=20)
        for script in barlow, dino, ijepa, mae, moco:
            flags = "--data shapes --recipe small --steps 2 --save-every 1 --out " + script.__name__
            script.main(common.parse(script.Config, flags.split()))
            probe.main([script.__name__ + "/final.pt", "pixels", "--data=shapes", "--epochs=1"])
            fisher.main([script.__name__, "--batches", "2"])
        print(common.data.__file__)
    """
    assert str(core) in python("-c", code, path=core)
    assert len(read_csv("runs/probe.csv")) == 6 and len([*Path().glob("*/fisher.csv")]) == 5


def test_training_and_scoring_need_no_extra(data):
    hidden = "matplotlib timm tifffile imagecodecs sklearn scipy".split()
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import fisher, probe, barlow"
    code += "; barlow.main(barlow.common.parse(barlow.Config, sys.argv[2:]))"
    code += "; probe.main(['run/final.pt', 'patches', '--shots', '2', '--data', sys.argv[1]])"
    python("-c", code, data, *toy_flags("barlow", data, "run", "--epochs 1"), path=ROOT)
    assert len(read_csv("runs/probe.csv")) == 2
