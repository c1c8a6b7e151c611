"""Saves a run as it goes, and restores it. Of a run's processes, only the first has the folder."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from small_data_ssl import checkpoints, log, machine, networks, parallel, run_folder
from small_data_ssl.checkpoints import Checkpoint
from small_data_ssl.cli import note
from small_data_ssl.disk import atomic, locked
from small_data_ssl.images import Images
from small_data_ssl.settings import Config
from small_data_ssl.stepper import Stepper
from small_data_ssl.tables import write_csv

SAVING_SHARE = 0.02  # last.pt is written after an epoch, unless that takes more of the run's time


class Writer:
    """Writes files in the order given, on a thread of its own, so that training need not wait."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)
        self.queue: deque[tuple[str, Future[None]]] = deque()

    def submit(self, name: str, write: Callable[[], None]) -> None:
        if self.queue and self.queue[-1][0] == name and self.queue[-1][1].cancel():
            self.queue.pop()  # that version was still waiting, and this one replaces it
        self.wait(leaving=3)
        previous = self.queue[-1][1] if self.queue else None

        def in_turn() -> None:
            if previous:  # a file counts on those before it, so a failure stops the rest
                previous.result()
            write()

        self.queue.append((name, self.thread.submit(in_turn)))

    def wait(self, leaving: int = 0) -> None:
        """Raises the error of a write that failed."""
        while len(self.queue) > leaving or (self.queue and self.queue[0][1].done()):
            self.queue.popleft()[1].result()


class Keeper:
    """`about` is what makes it this run. That goes into every checkpoint, beside the weights."""

    def __init__(
        self, folder: Path, about: Checkpoint, stepper: Stepper, encoder: Any, images: Images
    ) -> None:
        self.folder, self.about, self.stepper = folder, about, stepper
        self.encoder, self.images, self.state = encoder, images, log.State()
        self.saved_at = self.saving_time = 0.0  # of last.pt

    @contextmanager
    def opened(self, cfg: Config, history: log.Log) -> Iterator[None]:
        """Take the folder, go on from what it holds, and leave when all is written."""
        self.cfg, self.history, self.writer = cfg, history, Writer()
        lock = nullcontext() if parallel.RANK else locked(self.folder / "last.pt")
        with lock, parallel.parting_after_success(), self.writer.thread:
            self.resume()
            try:
                yield
            except FloatingPointError as error:
                if not parallel.RANK:  # then the same command with a lower --lr may take the folder
                    (self.folder / run_folder.DIVERGED).touch()
                raise FloatingPointError(
                    f"{error} by step {self.state.step}; {self.folder / 'last.pt'} is the last "
                    "good checkpoint. Try a lower --lr"
                ) from error
            self.writer.wait()

    def resume(self) -> None:
        cfg, about = self.cfg, self.about
        about["config"] = asdict(cfg)
        saved = parallel.on_first(lambda: run_folder.resume(self.folder, about, cfg))
        board = self.folder / "tensorboard" if cfg.tensorboard and not parallel.RANK else None
        self.history.start(saved["state"].pop("log") if saved else [], board)
        if saved:
            self.stepper.restore(saved)
            vars(self.state).update(saved["state"])
            self.about = run_folder.continued(saved, about)
            if self.state.stage != "done":
                note(f"resuming from step {self.state.step}")
            elif saved["code"] != about["code"]:
                self.save_progress()
            elif not parallel.RANK:
                self.write_records(saved, self.history.rows)  # in case a kill cut them off
        elif cfg.init:  # only now, so that resuming needs neither that file nor a network
            from small_data_ssl import pretrained

            parts = self.stepper.model.modules()
            met = pretrained.start((x for x in parts if type(x) is type(self.encoder)), cfg.init)
            about["seen"] = torch.cat([about["seen"], met.keys]).unique()
            about["looks"] = torch.cat([about["looks"], met.looks])

    def load(self, name: str) -> Checkpoint:
        self.writer.wait()
        return parallel.on_first(lambda: checkpoints.load(self.folder / name))

    def checkpoint(self, resumable: bool, is_scored: bool) -> Checkpoint:
        """A copy, which later steps leave as it is."""
        stepper, encoder = self.stepper, self.encoder
        if isinstance(encoder, networks.ConvNet) and is_scored:
            encoder = networks.fitted(encoder, self.images, stepper.precision)
        saved = self.about | self.history.place(self.state.step)
        saved["rising"] = log.is_rising([*self.history.scores("knn").values()])
        saved |= {"pool": encoder.pool, "encoder": encoder.state_dict(), "always_mirrors": False}
        saved["model"] = stepper.model.state_dict()
        if resumable:
            saved |= {"optimizer": stepper.opt.state_dict(), "scaler": stepper.scaler.state_dict()}
            saved["state"] = vars(self.state) | {"log": self.history.rows}
        return checkpoints.on_cpu(saved, {})

    def save(self, name: str, resumable: bool = False) -> None:
        if not parallel.RANK:
            may_be_final = bool(self.cfg.patience) and name == "best.pt"
            self.write(name, self.checkpoint(resumable, is_scored=may_be_final or not resumable))

    def write(self, name: str, saved: Checkpoint) -> None:
        if not parallel.RANK:
            self.writer.submit(name, lambda: checkpoints.save(self.folder / name, saved))

    def save_snapshot(self) -> None:
        """If one is due at this step."""
        cfg, step, epoch = self.cfg, self.state.step, self.history.steps_per_epoch
        if (every := cfg.save_steps or cfg.save_every * epoch) and step % every == 0:
            self.save(f"step_{step:06d}.pt" if cfg.save_steps else f"epoch_{step // epoch:04d}.pt")

    def save_progress(self, if_cheap: bool = False) -> None:
        """last.pt, run.json and log.csv."""
        began = time.monotonic()
        if parallel.RANK or (if_cheap and began - self.saved_at < self.saving_time / SAVING_SHARE):
            return
        saved = self.checkpoint(resumable=True, is_scored=False)
        self.saved_at, copying = began, time.monotonic() - began

        def write() -> None:
            began = time.monotonic()
            checkpoints.save(self.folder / "last.pt", saved)
            self.write_records(saved, saved["state"]["log"])
            self.saving_time = copying + time.monotonic() - began

        self.writer.submit("last.pt", write)
        if not if_cheap:
            self.writer.wait()
        batch, processes = min(self.cfg.batch_size, len(self.images)), parallel.PROCESSES
        is_taken = bool(self.state.step and self.cfg.out)
        half = max(2, batch // 2 // processes * processes)
        machine.smaller_batch = f"--batch-size {half}" + " --restart" * is_taken

    def write_records(self, about: Checkpoint, rows: list[dict[str, Any]]) -> None:
        """run.json and log.csv, which can be read without a checkpoint."""
        record = {key: about[key] for key in ("method", "flags", "code", "earlier_code", "source")}
        free = run_folder.FREE_SETTINGS
        record["config"] = {name: x for name, x in about["config"].items() if name not in free}
        try:
            with atomic(self.folder / "run.json") as partial:
                partial.write_text(json.dumps(record, indent=1) + "\n")
            write_csv(self.folder / "log.csv", rows, log.COLUMNS)
        except PermissionError as error:  # on Windows, while a spreadsheet shows the log
            self.history.warn(f"{error}. last.pt keeps the rows; this command writes them again")
