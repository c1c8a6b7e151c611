"""Nothing of the user's is replaced, text stays text, and past a limit comes one line."""

import csv
import errno
import os
import signal
import stat
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, load, read_csv, save, train, write_vtab

import common
import probe
from small_data_ssl import scores, tables
from small_data_ssl.cli import InputError
from small_data_ssl.own import predictions


def colour(data, flags):
    probe.main(["colour", "--data", str(data), "--image-size", "8", *flags.split()])


def test_an_export_replaces_only_an_export():
    np.savez("blood.npz", train_images=np.zeros((4, 8, 8), "u1"))
    before = Path("blood.npz").read_bytes()
    with pytest.raises(InputError, match="blood.npz is no export"):
        colour("blood.npz", "--export blood.npz")
    for _ in range(2):
        colour("blood.npz", "--export features.npz")
    assert Path("blood.npz").read_bytes() == before


def test_an_export_heeds_tasks():
    colour(write_vtab(Path("bundle"), ["cifar", "dtd"]), "--export x.npz --tasks dtd")
    assert set(np.load("x.npz")["tasks"]) == {"dtd"}


def test_a_corrected_label_is_not_lost(data):
    for split in ("test", "val"):
        colour(data, f"--predict {data / split} --out labels.csv")
    Path("labels.csv").write_text(text := Path("labels.csv").read_text().replace(",class", ",x", 1))
    with pytest.raises(InputError, match="another --out"):
        colour(data, f"--predict {data / 'test'} --out labels.csv")
    assert Path("labels.csv").read_text() == text


@pytest.mark.skipif(sys.platform == "win32", reason="sets modes")
def test_a_mode_is_kept_and_a_read_only_table_is_refused_before_the_work(data, monkeypatch):
    colour(data, "--protocol knn --out p.csv")
    os.chmod("p.csv", 0o600)
    colour(data, "--protocol knn --out p.csv")
    assert stat.S_IMODE(os.stat("p.csv").st_mode) == 0o600
    os.chmod("p.csv", 0o444)
    monkeypatch.delattr(probe, "features")
    with pytest.raises(SystemExit, match="read-only: 'p.csv'"):
        common.launch(lambda: colour(data, "--out p.csv"))


def test_a_failed_write_names_its_file(data, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    load(data, 32)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*last.pt"):
        train(data)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_a_signal_leaves_no_partial_file():
    code = "import os, pathlib, time; from small_data_ssl import cli, disk\ndef main():\n"
    code += "  with disk.atomic(pathlib.Path('x')) as file:\n"
    code += f"    file.touch(); os.kill(os.getpid(), {signal.SIGTERM:d}); time.sleep(9)\n"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", f"{code}cli.launch(main)"], env=environment)
    assert done.returncode == 130 and not os.listdir()


def test_a_carriage_return_stays_in_its_cell():
    tables.write_csv(Path("t.csv"), [{"file": "a\r=1+1", "label": "b"}])
    with open("t.csv", newline="") as file:
        assert list(csv.reader(file)) == [["file", "label"], ["a\r=1+1", "b"]]


def test_a_table_may_have_capitals_and_spaces(data):
    colour(data, "--protocol knn --out p.csv")
    (row,) = scores.read(Path("p.csv"))
    plain = {name: cell for name, cell in row.items() if "," not in cell and "_path" not in name}
    Path("p.csv").write_text(", ".join(plain).title() + "\n" + ", ".join(plain.values()))
    assert scores.read(Path("p.csv")) == [plain]


def test_a_vast_image_is_skipped_unread(capsys):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    save("set/small.png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0)
    Path("set/vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT"))
    tile, shape = np.zeros((1024, 1024), "f4"), {"shape": (12_288, 12_288), "dtype": "f4"}
    tiles = (tile if i == 0 else None for i in range(144))
    pytest.importorskip("tifffile").imwrite("set/vast.tif", tiles, **shape, tile=tile.shape)
    assert len(load("set")["train"]) == 1 and capsys.readouterr().err.count("past the limit") == 2


def test_deep_folders_and_vast_class_numbers_are_refused():
    save("set/" + "a/" * 70 + "x.png")
    with pytest.raises(InputError, match="over 64 deep"):
        load("set")
    (write_vtab(Path("bundle"), ["t"]) / "t/test.txt").write_text("test/0.png 2000000000")
    with pytest.raises(InputError, match="line 1: .*class number to 99,999"):
        load("bundle")


@pytest.mark.parametrize("flags", ["--image-size 100000", "--epochs 1000000000"])
def test_a_vast_run_is_refused(data, flags):
    with pytest.raises(InputError, match="must be from|past the limit"):
        train(data, flags=flags)


@pytest.mark.parametrize("flags", [f"--batch-size {10**20}", "--shots 1 --draws 100000000"])
def test_a_vast_probe_is_refused(data, flags):
    with pytest.raises(InputError, match="must be from"):
        colour(data, flags)


def test_thousands_of_classes_fit_a_spreadsheets_cell():
    labels, names = np.arange(5000), [f"the class of number {i}" for i in range(5000)]
    row = scores.by_class(np.where(labels == 77, 0, labels)[None], labels, names)
    assert len(row["recall"]) < 32_767 and row["recall"].startswith('{"the class of number 77": 0')


def test_confidence_is_calibrated(capsys):
    """The labels are random, so a guess is right half of the time, however well it fits them."""
    for i in range(160):
        save(
            f"{'set' if i < 100 else 'new'}/{i % 2}/{i}.png",
            np.random.RandomState(i).randint(256, size=(8, 8), dtype="u1"),
        )
    probe.main("pixels --data set --image-size 8 --predict new".split())
    confidence = [float(row["confidence"]) for row in read_csv("runs/predictions.csv")]
    assert max(confidence) < 0.75 and 35 < float(capsys.readouterr().out.partition("%")[0]) < 65


def test_calibration_finds_how_often_a_guess_is_right():
    claimed = torch.rand(20_000).double() / 2 + 0.5
    truth = (claimed.logit() / 3).sigmoid()
    found = predictions.calibrated(claimed, claimed, torch.rand(20_000) < truth)
    torch.testing.assert_close(found, truth, atol=0.03, rtol=0)
