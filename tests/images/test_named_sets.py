"""The named sets' direct path, and their downloads, against a server on loopback."""

import hashlib
import http.server
import io
import os
import pickle
import shutil
import ssl
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch
from helpers import assert_identical, load, read_csv, save, train, write_vtab

import probe
from small_data_ssl import data as datasets, downloads
from small_data_ssl.cli import InputError
from small_data_ssl.images import Reading


@pytest.fixture
def host(monkeypatch):
    """Serves `files`. Each request first takes the next of `faults`: a status, or a cut."""
    state = SimpleNamespace(files={}, faults=[], asked=[], waits=[], has_ranges=True)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][6:-1]) if state.has_ranges else 0
            state.asked.append((self.path, start))
            fault = state.faults.pop(0) if state.faults else None
            if isinstance(fault, int) or self.path not in state.files:
                return self.send_error(fault or 404)
            body = state.files[self.path][start:]
            self.send_response(206 if state.has_ranges else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if fault == "cut" else body)

        def log_message(self, *_):
            pass

    def publish(name, content, where="/a.zip"):
        state.files[where], url = content, f"http://127.0.0.1:{server.server_port}"
        entry = hashlib.sha256(content).hexdigest(), f"{url}/a.zip", f"{url}/mirror.zip"
        monkeypatch.setitem(downloads.DOWNLOADS, name, entry)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=state.waits.append))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.publish = publish
        yield state
        server.shutdown()


CONTENT = bytes(range(256)) * 4


def fetched():
    return downloads.download("vtab", Path("cache")).read_bytes()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_busy_host_is_tried_again_and_a_cut_file_goes_on(host, has_ranges):
    host.publish("vtab", CONTENT)
    host.faults, host.has_ranges = [429, "cut", 504], has_ranges
    assert fetched() == fetched() == CONTENT
    assert host.asked == [("/a.zip", start * has_ranges) for start in (0, 0, 100, 100)]
    assert host.waits == sorted(host.waits) and len(host.waits) == 3


@pytest.mark.parametrize("fault", ["missing", "another file", "busy"])
def test_a_mirror_takes_over(host, fault):
    host.publish("vtab", CONTENT, "/mirror.zip")
    host.files |= {"/a.zip": b"<html>"} if fault == "another file" else {}
    host.faults = [503] * 4 * (fault == "busy")
    assert fetched() == CONTENT and len(host.asked) == (5 if fault == "busy" else 2)


def test_a_failed_download_says_where_to_put_the_file_and_that_file_is_checked(host):
    host.publish("vtab", CONTENT, "/elsewhere")
    with pytest.raises(InputError, match=r"404.*mirror.zip .*cache.a.zip$"):
        fetched()
    Path("cache/a.zip").write_bytes(CONTENT[:500])
    with pytest.raises(InputError, match="a.zip is cut off"):
        load("vtab")
    Path("cache/a.zip").write_bytes(CONTENT)
    assert fetched() == CONTENT


def test_missing_certificates_are_named(host, monkeypatch):
    def refuse(*_, **__):
        raise URLError(ssl.SSLCertVerificationError("certificate verify failed"))

    host.publish("vtab", CONTENT)
    monkeypatch.setattr(downloads, "urlopen", refuse)
    with pytest.raises(InputError, match="Install Certificates.command"):
        fetched()


def assert_same_splits(ours, theirs):
    assert [*ours] == [*theirs]
    for a, b in zip(ours.values(), theirs.values(), strict=True):
        assert_identical(*([x.pixels, x.labels, x.keys] for x in (a, b)))
        assert ([*a.names], [*a.classes], a.is_published) == ([*b.names], [*b.classes], True)
        assert a.original(a.names[0]) == b.original(b.names[0])


@pytest.mark.parametrize("size", [8, 12])
def test_tiny_imagenet_from_its_archive_is_its_unpacked_folder(host, size):
    root, rng = Path("parent/tiny-imagenet-200"), np.random.RandomState(0)
    names = [f"train/{wnid}/images/{wnid}_{i}" for wnid in ("n09", "n01") for i in (2, 10)]
    for i, name in enumerate([*names, "val/images/val_2", "val/images/val_10", "test/images/t"]):
        save(root / f"{name}.JPEG", rng.randint(256, size=(12, 12, 3)[: 2 + i % 2], dtype="u1"))
    (root / "train/n01/n01_boxes.txt").touch()
    (root / "val/val_annotations.txt").write_text("val_2.JPEG\tn09\t0\nval_10.JPEG\tn01\t0\n")
    host.publish("tiny-imagenet", Path(shutil.make_archive("set", "zip", "parent")).read_bytes())
    assert_same_splits(load("tiny-imagenet", size), load(root, size))
    assert not [*Path("cache").rglob("*.JPEG")]
    os.remove("cache/a.zip")
    host.files.clear()
    assert load("tiny-imagenet", size)["val"].labels.tolist() == [1, 0]  # from the cache alone


def test_vtab_from_its_archive_is_its_unpacked_folder_and_its_knn_asks_20(host, data):
    root = write_vtab(Path("parent/vtab-1k"), ["eurosat", "cifar"])
    host.publish("vtab", Path(shutil.make_archive("set", "zip", "parent")).read_bytes())
    ours, theirs = (
        dict(datasets.each_task(x, Reading(8, Path("cache")))) for x in ("vtab", str(root))
    )
    assert [*ours] == [*theirs] == ["cifar", "eurosat"]
    assert_same_splits(ours["cifar"], theirs["cifar"])
    # All six references vote, three against three, so every query gets the lower label.
    run = train(data, flags="--monitor vtab --cache cache --epochs 1 --min-cooldown-steps 1")
    assert read_csv(run / "log.csv")[0]["monitor_knn"] == "50.0"
    probe.main("pixels --data vtab --cache cache --image-size 8 --epochs 1".split())
    assert read_csv("runs/probe.csv")[0]["train_images"] == "12"


def test_cifar10_from_its_archive(host):
    rows, file = np.random.RandomState(0).randint(256, size=(3, 3072), dtype="u1"), io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for i, name in (
            (1, "data_batch_2"),
            (2, "test_batch"),
            (0, "data_batch_1"),
            (0, "batches.meta"),
        ):
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content := pickle.dumps({"data": rows[i : i + 1], "labels": [i + 5]}))
            tar.addfile(member, io.BytesIO(content))
    host.publish("cifar10", file.getvalue())
    known, test = load("cifar10", 32).values()
    assert (known.labels.tolist(), test.labels.tolist()) == ([5, 6], [7])
    assert (torch.cat([known.pixels, test.pixels]).flatten(1).numpy() == rows).all()  # R, G, B
