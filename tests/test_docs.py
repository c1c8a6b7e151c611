"""Every command and snippet in the README and docs/, page by page and in order, at toy size."""

import ast
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TOY, read_csv, run_script, write_vtab

import common
from benchmarks import speed
from small_data_ssl import data as datasets, run_folder, scripts

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_PROGRAMS = {"parallel", "sbatch", "pip", "source"}
TOY_FLAGS = {
    "probe": "--epochs 1 --precision fp32",
    "fisher": "--batches 2",
    "plot": "",
    "prepare": "",
}


def blocks(page):
    return re.findall(r"```(bash|python)\n(.*?)```", page.read_text("utf-8"), re.S)


def run_python(name, words):
    stem = Path(name).stem
    path = Path(name) if Path(name).exists() else ROOT / name
    if stem in TOY_FLAGS:
        found = (sorted(ROOT.glob(w)) if w.startswith("results/") else [] for w in words)
        words = [str(x) for w, paths in zip(words, found, strict=True) for x in paths or [w]]
        return run_script(path, [*words, *TOY_FLAGS[stem].split()])
    cfg = common.parse(scripts.load(path).Config, words)  # the folder is the real one's
    out = run_folder.path_of(cfg, stem)
    toy = [*TOY.split(), "--schedule", cfg.schedule, "--epochs", "2", "--out", str(out)]
    toy += ["--steps", "4"] * bool(cfg.steps) + ["--eval-steps", "2"] * bool(cfg.eval_steps)
    if getattr(cfg, "masks", "") == "official":  # they need a grid of 8 x 8
        toy += ["--patch-size", "4"]
    toy += ["--arch", "conv"] * (cfg.arch == "conv")  # its poolings exist in no other network
    if cfg.init:  # the weights fix the network
        toy += ["--arch", cfg.arch, "--patch-size", str(cfg.patch_size), "--epochs", "1"]
    run_script(path, [*words, *toy, "--min-cooldown-steps", "1", "--save-every", "1"])


def run_target(variables, words):
    """test_experiments.py checks the jobs, so here it is enough that they are planned."""
    target = words[words[:1] == ["jobs"] :]
    if target[:1] == ["benchmark"]:
        speed.parse(words[1:])
    elif target[:1] not in (["test"], ["lint"], ["gpu-check"]):
        environment = os.environ | variables | {"PYTHON": sys.executable, "PRETRAINED": ""}
        command = ["bash", ROOT / "run_all.sh", "jobs", *target]
        assert subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def run_line(line):
    words = shlex.split(line.partition(" > ")[0], comments=True)
    variables = {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        variables.update([words.pop(0).split("=", 1)])
    if not words or words[0] in OTHER_PROGRAMS:
        return
    if words[0] == "torchrun":  # test_parallel.py runs the launcher
        words = ["python", *words[words.index("--") + 1 :]]
    if words[:2] == ["python", "-m"]:
        words = ["python", words[2].replace(".", "/") + ".py", *words[3:]]
    if words[0] == "python":
        run_python(words[1], words[2:])
    else:
        assert words[:2] == ["bash", "run_all.sh"], line
        run_target(variables, words[2:])


def follow(page, data, monkeypatch, capsys):
    """Returns the variables that the page's Python left."""
    shutil.copytree(data, "eurosat")
    shutil.copytree(data / "test", "new")
    bundle, find = write_vtab(Path("bundle"), ["cifar", "eurosat"]), datasets.tasks
    toys = {"tiny-imagenet": data, "cifar10": data, "vtab": bundle}
    monkeypatch.setattr(datasets, "tasks", lambda s, *a: find(str(toys.get(s, s)), *a))
    monkeypatch.setattr(datasets, "SHAPES", {"train": 100, "val": 20, "test": 20})
    variables = {}
    for language, text in blocks(page):
        if language == "python":
            capsys.readouterr()
            exec(text, variables)
            assert capsys.readouterr().out.strip() in page.read_text("utf-8")  # as its answer says
        else:
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line)
    return variables


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_its_commands_run(page, data, monkeypatch, capsys, request):
    if page.name == "own-images.md":
        request.getfixturevalue("hub")
    left = follow(page, data, monkeypatch, capsys)
    if page.name == "own-images.md":  # for both poolings
        snippet = next(text for language, text in blocks(page) if language == "python")
        run_line("python -m ijepa --data eurosat --out runs/ijepa")
        run_line(
            "python -m probe runs/ijepa/final.pt --data eurosat --export runs/ijepa/features.npz"
        )
        for run, pool in (("runs/eurosat", "cls"), ("runs/ijepa", "mean")):
            exec(snippet.replace("runs/eurosat", run), left)
            expected = torch.tensor(left["exported"]["features"][0])
            torch.testing.assert_close(left["feature"], expected, atol=1e-4, rtol=0)
            assert left["saved"]["pool"] == pool
    if page.name == "9-your-method.md":  # both edits took hold, and the evaluators know the method
        run_line("python byol.py --data shapes --recipe small --out runs/byol")
        run_line("python probe.py runs/byol/final.pt --data shapes")
        assert read_csv("runs/probe.csv")[0]["method"] == "byol"
        model, _ = scripts.rebuild(torch.load("runs/byol/final.pt"))
        assert isinstance(model.predictor[-1], torch.nn.Linear) and len(model.predictor) == 4
        x = torch.randn(4, 3)
        assert scripts.load(Path("byol.py")).contrastive_loss(x, -x, 0.1) == pytest.approx(4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', page.read_text("utf-8")):
        file, _, anchor = link.partition("#")
        assert (target := page.parent / file if file else page).exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in {
                re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
            }, link


@functools.cache
def defined_names():
    """Functions, classes, methods, variables, arguments, and the words of short strings."""
    names = set(dir(torch)) | set(re.findall(r"\w+", (ROOT / "run_all.sh").read_text("utf-8")))
    for path in [
        *ROOT.glob("*.py"),
        *ROOT.glob("ex*/*.py"),
        *ROOT.glob("docs/course/*.py"),
        *ROOT.glob("small_data_ssl/**/*.py"),
    ]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names |= {getattr(node, field, None) for field in ("name", "id", "attr", "arg")}
            if isinstance(node, ast.Constant) and len(str(node.value)) < 30:
                names |= set(re.findall(r"\w+", str(node.value).replace("-", "_")))
            elif isinstance(node, ast.ClassDef):
                names |= {f"{node.name}.{getattr(member, 'name', '')}" for member in node.body}
        names.add(path.stem)
    return names


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/course/*.md")), ids=lambda page: page.name)
def test_the_functions_and_flags_that_the_course_names_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for name in re.findall(r"`([\w.]+)(?<!\.py)(?<!\.pt)(?<!\.csv)(?<!\.png)(?<!\.txt)`", text):
        parts = [name] if re.match(r"[A-Z]\w+\.", name) else name.split(".")
        assert set(parts) <= defined_names(), name
    for flag in re.findall(r"[` ]--(?:no-)?([a-z][a-z-]+)", text):
        assert flag.replace("-", "_") in defined_names(), flag
