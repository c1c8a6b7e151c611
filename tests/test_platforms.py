"""A run's first minute, and other people's machines, each played by a stand-in."""

import io
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, load, read_csv, run_script, save, steer, toy_flags, train
from PIL import Image

import common
from benchmarks import gpu_check
from small_data_ssl import cli, machine
from small_data_ssl.cli import InputError

needs_a_shell = pytest.mark.skipif(sys.platform == "win32", reason="its stand-ins are sh scripts")


def follow(advice):
    _, script, *words = shlex.split(advice)
    run_script(script, words)


def test_a_gpus_run_on_a_cpu_says_so_before_any_work_and_its_advice_works(
    data, monkeypatch, capsys
):
    flags = f"--data {data} --arch tiny --n 8 --steps 2 --seed 3 --out run"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common, "evaluate", lambda *_: sys.exit())
        run_script(ROOT / "moco.py", flags.split())
    said = capsys.readouterr().err
    assert "meant for a GPU" in said and "--torch-backend auto" in said
    follow(said.partition("for a CPU: ")[2].splitlines()[0])
    config = torch.load("run_small/final.pt")["config"]
    assert (config["arch"], config["n"], config["steps"], config["seed"]) == ("micro", 8, 2, 3)
    assert "meant for a GPU" not in capsys.readouterr().err


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_run_ends_with_a_command_that_works(data, has_labels, capsys):
    images = shutil.copytree(
        data if has_labels else data / "train/class0", Path("my set").absolute()
    )
    train(images, None, "--n 8 --epochs 1 --min-cooldown-steps 1")
    follow(capsys.readouterr().err.splitlines()[-1].removeprefix("next: "))
    assert (
        len(read_csv("runs/probe.csv")) == 2 if has_labels else Path("runs/neighbours.png").exists()
    )


@pytest.mark.parametrize("step", [0, 3])
def test_out_of_memory_names_a_batch_that_works(data, step, monkeypatch):
    flags = toy_flags("barlow", data, "run")

    def small_card(run):
        if run.batch_size > 4 and run.state.step == step:
            raise torch.OutOfMemoryError

    steer(monkeypatch, small_card, saving_share=float("inf"))
    with pytest.raises(SystemExit, match="^error: out of memory; try --batch-size 4") as end:
        run_script(ROOT / "barlow.py", flags)
    run_script(ROOT / "barlow.py", [*flags, *str(end.value).partition("try ")[2].split()])
    assert Path("run/final.pt").exists()


def test_a_slow_knn_shows_progress(monkeypatch, capsys):
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    common.features(common.ViT("micro", 8), torch.zeros(1000, 3, 8, 8, dtype=torch.uint8))
    assert "1/2" in capsys.readouterr().err


def test_a_worker_thread_draws_no_bar_inside_its_callers(capsys):
    def work(part):
        return [*cli.progress(part, "a part")]

    assert [*machine.each_part(work, [[1], [2]], "cpu")] == [[1], [2]]
    assert not capsys.readouterr().err
    assert work([1]) and "a part" in capsys.readouterr().err


def program(name, text):
    Path("bin").mkdir(exist_ok=True)
    (path := Path("bin", name).absolute()).write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@needs_a_shell
def test_a_card_that_torch_cannot_use_stops_no_run_on_the_cpu(monkeypatch):
    monkeypatch.setenv(
        "PATH", f"{Path(program('nvidia-smi', 'echo 8.6')).parent}:{os.environ['PATH']}"
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert machine.pick_device().type == "cpu"


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("GeForce RTX 4070", (8, 9), "bf16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("GeForce RTX 2060", (7, 5), "fp16"),
        ("GeForce GTX 1660 Ti", (7, 5), "fp32"),
        ("NVIDIA T1000", (7, 5), "fp32"),
        ("Tesla P40", (6, 1), "fp32"),
    ],
)
def test_fp16_is_only_for_tensor_cores(name, capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert machine.pick_precision(torch.device("cuda")) == precision


PIP = "import sys; print('pip', *sys.argv[1:], file=open('calls', 'a'))"
NEEDED = {"torch": "2.6.0+cu118", "torchvision": "0.21", "pillow": "10.1", "filelock": "3.13"}
NEEDED |= dict.fromkeys("charset_normalizer numpy tqdm matplotlib".split(), "9")


@needs_a_shell
@pytest.mark.parametrize(
    ("target", "change", "extras"),
    [
        ("demo", {}, None),
        ("demo", {"pillow": "9.5"}, "[plot]"),
        ("demo", {"matplotlib": None}, "[plot]"),
        ("own", {}, "[plot,pretrained,tiff]"),
    ],
)
def test_run_all_keeps_the_torch_that_is_there_and_needs_no_ensurepip(target, change, extras):
    """In a bare Python, which has only the packages' names, and a pip that notes its calls."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "base"], check=True)
    (site,) = Path("base").glob("lib/*/site-packages")
    for name, version in (NEEDED | change).items():
        if version:
            (site / f"{name}-{version}.dist-info").mkdir()
            (site / f"{name}-{version}.dist-info/METADATA").write_text(
                f"Name: {name}\nVersion: {version}"
            )
    (site / "torch.py").write_text("mine = 'kept'")
    (site / "pip.py").write_text(PIP)
    Path("copy").mkdir()
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, "copy")
    Path("copy/experiments.py").write_text("import torch; print(torch.mine)")
    environment = os.environ | {"PYTHON": os.path.abspath("base/bin/python"), "PYTHONPATH": ""}
    done = subprocess.run(["bash", "copy/run_all.sh", target], env=environment, capture_output=True)
    assert done.stdout == b"kept\n", done.stderr
    assert (
        Path("calls").read_text().endswith(f"copy{extras}\n")
        if extras
        else not Path("calls").exists()
    )


def test_a_decode_that_read_nothing_is_not_cached(monkeypatch):
    save("set/1.png", 1)
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="none of.*1.png.*transparency"),
    ):
        patch.delattr(Image.Image, "has_transparency_data")  # as before Pillow 10.1
        load("set")
    assert len(load("set")["train"]) == 1


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_for_windows_keeps_the_scripts_line_endings():
    for name in (".gitattributes", "run_all.sh"):
        shutil.copy(ROOT / name, name)
    for command in ("init -q", "add .", "checkout-index -a --prefix=out/"):
        subprocess.run(["git", "-c", "core.autocrlf=true", *command.split()], check=True)
    assert Path("out/run_all.sh").read_bytes() == Path("run_all.sh").read_bytes()


def test_output_is_utf8_in_a_pipe_of_cp1252(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    cli.launch(lambda: (print("José 猫"), cli.note("猫")))
    assert [s.buffer.getvalue().decode().strip() for s in (sys.stdout, sys.stderr)] == [
        "José 猫",
        "猫",
    ]


@pytest.mark.parametrize(
    ("folder", "cache"), [("/content/drive/MyDrive/x", "/content/data"), ("/x", "data")]
)
def test_the_cache_stays_off_google_drive(folder, cache, monkeypatch):
    monkeypatch.setattr(os, "getcwd", lambda: folder)
    assert runpy.run_path(cli.__file__)["CACHE"] == cache


@pytest.mark.parametrize("gain", [1, 1.05])
def test_gpu_check_finds_one_wrong_gradient(gain, monkeypatch):
    def compiled(model, mode):
        if mode == "on":
            model.encoder.blocks[1].norm1.weight.register_hook(lambda gradient: gain * gradient)
        return model

    monkeypatch.setattr(machine, "compiled", compiled)
    flags = "--arch micro --image-size 16 --batch-size 8".split()
    args = SimpleNamespace(device="cpu", flags=flags, compiles=True)
    assert gpu_check.gradients(args)["passed"] == (gain == 1)
