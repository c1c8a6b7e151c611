"""Two CPU processes on loopback against one."""

import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    METHODS,
    ROOT,
    assert_same_run,
    read_csv,
    record_steps,
    steer,
    stop_at,
    toy_flags,
    train,
)

import common
from small_data_ssl import parallel
from small_data_ssl.cli import InputError

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
pytestmark = [pytest.mark.slow, on_linux]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
CASES = {method: (method, "--steps 2") for method in METHODS}
CASES["resnet50"] = "extras.vicreg", "--steps 1 --arch resnet50 --save-every 0"


def as_rank(rank, folder, work, data):
    """Each process has a folder of its own, as on machines that share no disk."""
    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    torch.save(work(data), folder / f"{rank}.pt")
    torch.distributed.barrier()


def on_two(processes, folder, work, data):
    children = [processes.Process(target=as_rank, args=(r, folder, work, data)) for r in (0, 1)]
    for child in children:
        child.start()
    for child in children:
        child.join(200)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def first_step(data, case):
    method, flags = CASES[case]
    rows, forward = [], common.Block.forward
    with mock.patch.object(
        common.Block, "forward", lambda b, x, *a: rows.append(len(x)) or forward(b, x, *a)
    ):
        step = record_steps(data, method, f"{flags} --out {case}")[0]
    buffers = {
        name: step.after[name] for name, _ in step.run.model.named_buffers() if name in step.after
    }
    return step.grads, buffers, sum(rows)


def first_steps(data):
    return {case: first_step(data, case) for case in CASES}


@pytest.fixture(scope="module")
def shared(processes, tmp_path_factory, data):
    return on_two(processes, tmp_path_factory.mktemp("two"), first_steps, data)


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_statistics_equal_one_processs(case, data, shared):
    gradients, buffers, rows = first_step(data, case)
    whole = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    for their_gradients, their_buffers, their_rows in (rank[case] for rank in shared):
        assert their_rows == rows / 2 and their_gradients.keys() == gradients.keys()
        tolerance = 0.05 if case == "resnet50" else 1e-3  # 53 BatchNorms magnify rounding
        for name, gradient in gradients.items():
            error = (their_gradients[name] - gradient).norm()
            assert error <= tolerance * gradient.norm() + 1e-5 * whole, name
        torch.testing.assert_close(their_buffers, buffers, atol=1e-2 * tolerance, rtol=tolerance)


def unclipped_norms(data):
    flags = "--schedule cosine --steps 1 --eval-every 0"
    norms, log = [], common.Run.log
    with mock.patch.object(
        common.Run, "log", lambda r, **v: norms.append(v["grad_norm"]) or log(r, **v)
    ):
        train(data, "norms", flags)
    return norms


def break_and_resume(data):
    train(data, "unbroken")
    for stage, step in (("main", 7), ("cooldown", 3)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            steer(patch, stop_at(step, stage), saving_share=math.inf)
            train(data, "broken")
    train(data, "broken")
    with pytest.raises(InputError, match="made with --lr"):  # every process hears of it
        train(data, "broken", "--lr 1")
    with pytest.raises(InputError, match="^a batch of 7 .* 2 processes.*size 6$"):
        train(data, "odd", "--batch-size 7")
    return unclipped_norms(data)


def test_one_process_writes_and_all_resume(processes, tmp_path, data):
    norms = on_two(processes, tmp_path, break_and_resume, data)
    assert_same_run(Path("0/broken"), Path("0/unbroken"))
    assert not os.listdir("1")
    # Clipping would hide a gradient that is too small by the number of processes.
    torch.testing.assert_close(norms, 2 * [unclipped_norms(data)], rtol=1e-4, atol=0)


def test_torchrun_gives_the_run_of_one_process(data, finished):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, "--", ROOT / "barlow.py", *toy_flags("barlow", data, "run")]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("2 processes") == 1 and parallel.PROCESSES == 1
    two, one = (
        [float(r["loss"]) for r in read_csv(run / "log.csv")[1:6]]
        for run in (Path("run"), finished("barlow"))
    )
    assert two == pytest.approx(one, rel=1e-3)
