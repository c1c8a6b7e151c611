"""What users have stored still opens, and what they install is whole.

format1.zip is a folder of images and an unfinished run on them, as format 1 wrote it. So that it
compresses, each tensor repeats its first 37 values. Never regenerate it; add one for a new format.
released_names.txt has a line for each public name of the first release: its module, the name, and
its arguments in order. released_scripts.zip has two scripts as users copied them then.
"""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import METHODS, ROOT, assert_same_run, read_csv, run_script, toy_flags, train

import barlow
import common
import fisher
import plot
import probe
from small_data_ssl.scoring import scores
from small_data_ssl.training import checkpoints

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


def test_a_format_1_run_resumes_and_every_evaluator_reads_it(stored, capsys):
    before, scored = read_csv(stored / "log.csv"), read_csv("scores.csv")
    barlow.main(common.parse(barlow.Config, FLAGS.split()))
    assert "resuming from step 4" in capsys.readouterr().err
    assert read_csv(stored / "log.csv")[:3] == before
    probe.main("run/final.pt --data images --out scores.csv".split())
    assert scores.read(Path("scores.csv"))[0].items() >= scored[0].items()
    fisher.main(["run", "--batches", "2"])
    assert [row["epoch"] for row in read_csv("run/fisher.csv")] == ["0", "2", "4"]
    assert len(plot.main(["fisher", "run", "scores.csv", "--no-published"]).axes) == 2


def test_an_encoder_loads_from_a_path(stored):
    path = stored / "epoch_0002.pt"
    for given in (path, str(path)):
        weights = common.load_encoder(given).state_dict()
        torch.testing.assert_close(weights, torch.load(path)["encoder"], atol=0, rtol=0)


@pytest.mark.parametrize("method", ["barlow", "extras.frugal"])
def test_a_users_copy_of_a_released_script_trains_as_ours_does(method, data, monkeypatch):
    # Those scripts take the views one by one, which rounds differently.
    monkeypatch.setattr(common, "each_view", lambda encoder, *views: map(encoder, views))
    shutil.unpack_archive(ROOT / "tests/released_scripts.zip")
    name = method.rpartition(".")[2]
    run_script(f"{name}.py", toy_flags(method, data, "run"))
    former = (
        "--pool cls --mix 0 --crops 7 --temperature 0.1 --weight-decay 0.05 --mimetic --sincos"
    ) * (name == "frugal")
    assert_same_run(Path("run"), train(data, "ours", former, method))
    assert torch.load("run/final.pt")["method"] == name
    fisher.main(["run/final.pt", "--batches", "2"])


CHECK_NAMES = """
import functools, importlib, inspect, sys
import common
for line in open(sys.argv[1]):
    module, name, *arguments = line.split()
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if arguments:
        now = inspect.signature(found).parameters.values()
        now = [p for p in now if p.name != "self" and not p.kind.name.startswith("VAR")]
        assert [p.name for p in now[: len(arguments)]] == arguments, line
        assert all(p.default is not p.empty for p in now[len(arguments) :]), line
import augment
assert augment is sys.modules["small_data_ssl.training.augment"]
print(common.__file__)
"""


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_bare_checkout_has_every_released_name():
    assert str(ROOT) in python("-c", CHECK_NAMES, ROOT / "tests/released_names.txt", path=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_has_every_released_name_and_trains_and_probes(source, data):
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
    assert str(site) in python("-c", CHECK_NAMES, ROOT / "tests/released_names.txt", path=site)
    assert (site / "augment.py").exists()
    Path("augment.py").write_text("raise SystemExit('a file of the user was imported')")
    python("-m", "extras.vicreg", *toy_flags("extras.vicreg", data, "run"), path=site)
    python("-m", "probe", "run/final.pt", "--data", data, "--epochs", "1", path=site)
    assert read_csv("runs/probe.csv")[0]["method"] == "vicreg"


FLOORS = ["small_data_ssl.figures", "small_data_ssl.scoring", "common"]
FLOORS += ["small_data_ssl.training", "small_data_ssl.images", "small_data_ssl"]
BASICS = {"torch", "torchvision", "numpy", "tqdm", "PIL", "filelock", *sys.stdlib_module_names}
EXTRAS = {"timm": {"pretrained.py", "baselines.py"}, "tifffile": {"tiffs.py"}}
EXTRAS["imagecodecs"] = {"decoding.py"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)


def test_imports_go_down_the_floors_and_each_extra_stays_with_its_feature():
    def floor(name):
        return next((i for i, f in enumerate(FLOORS) if f"{name}.".startswith(f"{f}.")), -1)

    paths = [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py"), *ROOT.glob("small_data_ssl/**/*.py")]
    assert len(paths) > len(METHODS) + 20
    for path in paths:
        own = floor(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports(path):
            if name.startswith("matplotlib"):
                assert FLOORS[own] == "small_data_ssl.figures", path
            elif extra := EXTRAS.get(name.split(".")[0]):
                assert path.name in extra, path
            elif name.split(".")[0] not in BASICS:
                assert floor(name) >= max(own, 0), f"{path} imports {name}"
