"""Fast equals plain, and a step never waits for its device.

By default this runs on the CPU, and traces each graph without generating code. TEST_DEVICE=cuda, or
TEST_DEVICE=cpu, uses that device and the real compiler, which takes minutes.
"""

import contextlib
import importlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import METHODS, assert_same_run, for_pretraining, read_csv, steer, stop_at, train
from torch.utils._python_dispatch import TorchDispatchMode

import barlow
import common
import ijepa
import moco
import probe
from small_data_ssl import checkpoints, machine, parallel
from small_data_ssl.cli import InputError

DEVICE = os.getenv("TEST_DEVICE", "cpu")
MODES = ["on", "graphs"] if DEVICE.startswith("cuda") else ["on"]


@pytest.fixture
def graphs(monkeypatch):
    """The code of each graph that is compiled. A graph break is an error."""
    codes, compile = [], torch.compile

    def record(function, dynamic, options):
        def backend(graph, inputs):
            codes.append(graph.code)
            if "TEST_DEVICE" not in os.environ:
                return graph.forward
            return torch._inductor.compile(graph, inputs, options)

        return compile(function, dynamic=dynamic, fullgraph=True, backend=backend)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", record)
    monkeypatch.setitem(common.VITS, "micro", (64, 2, 2, 8))  # half the blocks to trace
    return codes


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [*METHODS, "extras.frugal --arch conv"])
def test_the_compiled_path_gives_the_plain_losses(case, mode, data, graphs, monkeypatch):
    """Through warm-up, every ramp, a deficit, a resume, a rewind and a cooldown."""
    method, _, flags = case.partition(" ")
    flags += f" --device {DEVICE} --deficit 0:1 --lr 1e-4" + " --small-crops 1" * ("dino" in case)

    def run(out, mode, first_knn=99, before_update=None):
        with monkeypatch.context() as patch:
            steer(patch, before_update, float("inf"), knn=range(first_knn, 0, -1))
            train(data, out, f"{flags} --compile {mode}", method)

    run("plain", "off")
    with pytest.raises(KeyboardInterrupt):
        run("fast", mode, before_update=stop_at(5))
    interrupted = [len(graphs)]
    run("fast", mode, first_knn=96)

    plain, fast = (read_csv(f"{run}/log.csv")[1:] for run in ("plain", "fast"))
    assert [row["step"] for row in fast] == "2 4 6 8 10 6 8 9".split()
    for column in ("loss", "grad_norm", "effective_rank"):
        values = [[float(row[column]) for row in log] for log in (fast, plain)]
        assert values[0] == pytest.approx(values[1], rel=5e-3), column
    # The monitor's encoder, the views and the loss: once each, or once more for the new model.
    assert interrupted == [3] and len(graphs) <= 6 and len(set(graphs)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_compiled_path_serves_the_official_masks_of_every_length(
    mode, data, graphs, monkeypatch
):
    lengths, views = set(), ijepa.Model.views

    def measured(model, images):
        drawn = views(model, images)
        lengths.add(tuple(x.shape[-1] for x in drawn))
        return drawn

    monkeypatch.setattr(ijepa.Model, "views", measured)
    flags = f"--device {DEVICE} --masks official --patch-size 4 --n 8 --eval-every 0 --lr 1e-4"
    flags += " --schedule cosine --epochs 24 --predictor-depth 1"
    runs = [train(data, x, f"{flags} --compile {x}", "ijepa") for x in ("off", mode)]
    plain, fast = ([float(row["loss"]) for row in read_csv(x / "log.csv")[1:]] for x in runs)
    assert fast == pytest.approx(plain, rel=5e-3)
    assert len(lengths) > 5 and 1 <= len(graphs) <= 2


@pytest.mark.slow
def test_compiled_graphs_do_not_depend_on_n_or_seed(data, graphs):
    """The compiler's cache is keyed on the graph, so it serves every point of a curve."""
    for out, flags in (("a", "--n 8 --seed 1"), ("b", "--n 24 --seed 2")):
        torch.compiler.reset()
        train(data, out, f"--device {DEVICE} --compile on --steps 1 --eval-every 0 {flags}")
    assert len(graphs) == 4 and graphs[:2] == graphs[2:]


class Reads(TorchDispatchMode):
    """Counts the operations that need a tensor's values on the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        self.count += function.overloadpacket.__name__ in waits
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("method", METHODS)
def test_nothing_in_a_step_waits_for_the_device(method, data, monkeypatch):
    """From one batch to the next, in the middle of an epoch: optimiser, teacher and log too."""
    iterate, reads, counts = common.Run.__iter__, Reads(), []

    def watch(run):
        for images in iterate(run):
            counts.append(reads.count)
            if DEVICE.startswith("cuda"):
                torch.cuda.set_sync_debug_mode("error" if run.state.step == 1 else "default")
            yield images

    monkeypatch.setattr(common.Run, "__iter__", watch)
    with reads:
        flags = f"--device {DEVICE} --n 32 --steps 4 --schedule cosine --eval-every 0"
        train(data, flags=flags, method=method)
    assert counts[1] == counts[2] < reads.count


@pytest.mark.parametrize("room", [0, 10**9])
def test_images_on_the_host_or_on_the_device_train_alike(data, finished, monkeypatch, room):
    monkeypatch.setattr(machine, "room_for_images", lambda device: room)
    images = for_pretraining(data, 32, "cache")[0]
    assert torch.is_tensor(images.to(torch.device(DEVICE)).store) == bool(room)
    run = train(data, flags=f"--device {DEVICE}")
    ours, usual = (read_csv(r / "log.csv") for r in (run, finished("barlow")))
    assert ours[0]["knn"] == usual[0]["knn"]
    if DEVICE == "cpu":  # a GPU draws other views
        assert ours[-1]["loss"] == usual[-1]["loss"]


def test_the_evaluators_run_on_the_device(data, finished):
    flags = f"--data {data} --protocol knn finetune --epochs 1 --device {DEVICE}"
    probe.main([str(finished("barlow") / "final.pt"), *flags.split(), "--precision", "fp32"])
    knn, _ = read_csv("runs/probe.csv")
    probe.main([knn["checkpoint"], "--data", str(data), "--protocol", "knn", "--device", "cpu"])
    assert read_csv("runs/probe.csv")[-1]["last"] == knn["last"]
    out = ["--out", "trace.csv", "--batches", "2", "--device", DEVICE]
    importlib.import_module("fisher").main([str(finished("barlow")), *out])
    assert all(float(row["trace"]) > 0 for row in read_csv(Path("trace.csv")))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "graphs"),
        ({"capability": (7, 5)}, "off"),  # a T4
        ({"system": "Windows"}, "off"),
        ({"compiler": False}, "off"),
        ({"device": "mps"}, "off"),
        ({"device": "cpu"}, "on"),
        ({"device": "cpu", "arch": "tiny"}, "off"),
        ({"arch": "tiny"}, "graphs"),
        ({"device": "cpu", "steps": 3000}, "off"),
        ({"device": "cpu", "compiler": False}, "off"),
        ({"device": "cpu", "system": "Darwin"}, "off"),
        ({"steps": 300}, "off"),
        ({"processes": 2}, "off"),
    ],
)
def test_compiling_is_chosen_only_where_it_can_work(monkeypatch, change, expected):
    usual = {"capability": (8, 6), "system": "Linux", "compiler": True, "arch": "micro"}
    it = SimpleNamespace(**usual | {"device": "cuda", "steps": 4000, "processes": 1} | change)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: it.capability)
    monkeypatch.setattr(machine.platform, "system", lambda: it.system)
    monkeypatch.setattr(machine, "can_compile", lambda _: it.compiler)
    device = torch.device(it.device)
    assert machine.pick_compile(device, it.steps, it.processes, arch=it.arch) == expected


@pytest.mark.slow
def test_a_machine_without_a_compiler_is_told_so(capsys):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        assert not machine.can_compile(torch.device("cpu"))
    assert "not compiling" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="it lacks backward_pass_autocast")
@pytest.mark.parametrize("loss", [barlow.barlow_loss, moco.contrastive_loss])
def test_an_fp32_loss_keeps_fp32_gradients_when_compiled(loss):
    """The scripts leave autocast for their losses. Backward must not come back under it."""
    a, b = torch.randn(2, 16, 32, requires_grad=True)

    def as_in_a_script(a, b):
        with torch.autocast("cpu", enabled=False):
            return loss(a, b, 0.2)

    def error():
        torch.compiler.reset()
        with torch.autocast("cpu", torch.bfloat16):
            value = torch.compile(as_in_a_script, backend="aot_eager")(a, b)
        fast, plain = (torch.autograd.grad(x, a)[0] for x in (value, loss(a, b, 0.2)))
        return (fast - plain).norm() / plain.norm()

    with machine.autograd_settings.patch(backward_pass_autocast="same_as_forward"):
        assert error() > 1e-3  # torch's default
        machine.compile_options("on")
        assert error() < 1e-5


@pytest.mark.parametrize(("encoder", "passes"), [("micro", 1), ("resnet50", 2)])
def test_both_views_go_through_a_vit_at_once(encoder, passes, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    with torch.device("meta"):
        model = barlow.Model(barlow.Config(arch=encoder, image_size=16))
    sizes = {model.encoder: [], model.projector: []}
    for module in sizes:
        module.register_forward_hook(lambda m, _, output: sizes[m].append(len(output)))
    model(*torch.empty(2, 4, 3, 16, 16, device="meta"))
    assert list(sizes.values()) == [[8 // passes] * passes, [4, 4]]  # BatchNorm sees one view


def test_attention_on_a_mac_gets_contiguous_inputs(monkeypatch):
    seen = []
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    monkeypatch.setattr(machine.F, "scaled_dot_product_attention", lambda *x: seen.extend(x))
    common.attend(*torch.rand(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4))
    assert [x.is_contiguous() for x in seen] == [True] * 3


def test_weights_that_a_gpu_shares_are_stored_once():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    saved = checkpoints.on_cpu({"encoder": model[0].state_dict(), "model": model.state_dict()}, {})
    assert saved["encoder"]["weight"] is saved["model"]["0.weight"]
    assert saved["model"]["0.weight"].data_ptr() != model[0].weight.data_ptr()


def test_a_held_log_ends_no_run(data, finished, monkeypatch, capsys):
    replace = Path.replace

    def as_on_windows(old, new):
        if Path(new).name == "log.csv":
            raise PermissionError(13, "Access is denied", str(new))
        return replace(old, new)

    expected = finished("barlow")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        run = train(data)
    assert "log.csv" in capsys.readouterr().err and not (run / "log.csv").exists()
    assert_same_run(train(data), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_processes_part_only_after_success(fails, monkeypatch):
    farewells = []
    monkeypatch.setattr(parallel, "PROCESSES", 2)
    monkeypatch.setattr(parallel.atexit, "register", farewells.append)
    with contextlib.suppress(ZeroDivisionError), parallel.parting_after_success():
        _ = 1 / (not fails)
    assert len(farewells) == (not fails)


def test_cuda_graphs_need_cuda(data):
    with pytest.raises(InputError, match="needs a CUDA device"):
        train(data, flags="--compile graphs")
