"""A run's record: what it says, the rows of log.csv, and saving, resuming and rewinding."""

import inspect
import math
import time
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from small_data_ssl.images.sources import NAMED
from small_data_ssl.plumbing import InputError, digest, note, progress, typed
from small_data_ssl.training import checkpoints, parallel, pretrained
from small_data_ssl.training.checkpoints import Checkpoint


@dataclass
class State:
    """Where a run stands. With the model and the optimiser, this is all that resuming needs."""

    stage: str = "main"  # then WSD's "cooldown" and "cooldown_monitor", then "done"
    step: int = 0  # updates in the present weights, so a rewind lowers it
    first_step: int = 0  # where the present stage began
    log: list[dict[str, Any]] = field(default_factory=list)


def name_of(model: type) -> str:
    """A script that does not name itself is known by its model's file or, with none, its class."""
    file = getattr(inspect.getmodule(model), "__file__", None) or "<"
    own = (f.__code__.co_filename for f in vars(model).values() if inspect.isfunction(f))
    return model.__name__ if (file := next(own, file)).startswith("<") else Path(file).stem


def fingerprint_of(monitor: Any) -> str:
    """Of the images and labels whose kNN chooses the checkpoint."""
    pairs = [(monitor.reference, monitor.queries), *monitor.other_tasks] if monitor else []
    return digest([(x.fingerprint(), x.labels.tolist()) for pair in pairs for x in pair])


class Journal:
    """Keeps the folder of `run`, a common.Run, whose model, optimiser and state it may reload."""

    def __init__(self, run: Any, script: str | None) -> None:
        self.run, self.cfg, self.state = run, run.cfg, run.state
        self.method = Path(script).stem if script else name_of(type(run.model))
        # The first release named a run for the file of its model's __init__.
        self.former_name = "" if script else Path(inspect.getfile(type(run.model).__init__)).stem
        self.folder = Path(run.cfg.out or checkpoints.default_folder(self.method, run.cfg))
        if begun := checkpoints.as_begun(self.method, run.cfg, typed(getattr(run.model, "cfg", 0))):
            self.go_on_as_begun(*begun)
        self.flags = checkpoints.changed_flags(run.cfg)
        self.monitored = fingerprint_of(run.monitor)
        self.logged: dict[str, list[Tensor]] = {}
        self.warned: set[str] = set()
        self.started = self.last_save = self.save_seconds = 0.0

    # What it says

    def check_settings(self) -> None:
        run, cfg, processes = self.run, self.cfg, parallel.PROCESSES
        if run.batch_size < cfg.batch_size:
            note(f"only {cfg.n} images: the batch shrinks from {cfg.batch_size} to {cfg.n}")
        if run.batch_size % processes:
            raise InputError(
                f"a batch of {run.batch_size} does not divide among {processes} processes; "
                f"try --batch-size {max(processes, run.batch_size // processes * processes)}"
            )
        if cfg.patience and not (run.monitor and run.monitor.k):
            raise InputError("--patience needs kNN readings: labels, and --eval-every above 0")
        if run.monitor and run.monitor.k and (count := len(run.monitor.queries)) < 100:
            note(f"warning: kNN has only {count} queries, so one is worth {100 / count:.1f} points")
        source = Path(cfg.data).expanduser().resolve()
        if cfg.data not in NAMED and self.folder.resolve().is_relative_to(source):
            note(
                f"warning: --out {self.folder} lies inside --data {cfg.data}, where a figure "
                "would be read as an image; choose an --out elsewhere"
            )
        if run.deficit_end > run.total_steps:
            epochs = run.total_steps // run.steps_per_epoch
            raise InputError(f"--deficit {cfg.deficit} goes beyond the run's {epochs} epochs")
        if cfg.deficit and (cfg.schedule == "wsd" or cfg.patience):
            note(
                "warning: a rewind could undo the deficit, so only readings after it can be best. "
                "The paper's deficit experiments use --schedule cosine, to the end"
            )
        if cfg.schedule == "cosine" and (cfg.warmup_steps or 0) >= run.total_steps:
            note(f"warning: all {run.total_steps} steps are warm-up; lower --warmup-steps")

    def warn(self, message: str) -> None:
        """Once for each kind of message, whatever its numbers."""
        if (kind := message.translate(str.maketrans("", "", "0123456789"))) not in self.warned:
            self.warned.add(kind)
            note(f"warning: {message}")

    def remaining(self, rates: list[float]) -> Iterator[float]:
        """The rates of the present stage's steps that are still to come, under a progress bar."""
        title = self.method if self.state.stage == "main" else self.state.stage
        done = self.state.step - self.state.first_step
        with progress(None, title, leave=True, total=len(rates), initial=done) as bar:
            bar.set_postfix_str(self.status(), refresh=False)
            for lr in rates[done:]:
                yield lr
                if self.state.log[-1]["step"] == self.state.step:
                    bar.set_postfix_str(self.status(), refresh=False)
                bar.update()

    def status(self) -> str:
        first, latest = self.state.log[0], ChainMap(*reversed(self.state.log))
        parts = [f"loss {latest['loss']:.4g}"] if "loss" in latest else []
        if "knn" in first:
            parts.append(f"kNN {latest['knn']:.1f}% (step 0: {first['knn']:.1f}%)")
        if "effective_rank" in first:
            parts.append(f"rank {latest['effective_rank']:.1f}")
        return ", ".join(parts)

    # Rows

    def log(self, values: dict[str, Tensor | float]) -> None:
        for name, value in values.items():  # .item() here would make every step wait for the GPU
            self.logged.setdefault(name, []).append(torch.as_tensor(value).detach().float().clone())

    def epoch_means(self) -> dict[str, float]:
        """Comes before any saving, and stops a run that diverged: no checkpoint holds a NaN."""
        logged = {name: torch.stack(values).cpu() for name, values in self.logged.items()}
        self.logged, step, is_finite = {}, self.state.step, logged["loss"].isfinite()
        if not is_finite.all():
            step += 1 + int(is_finite.int().argmin()) - len(is_finite)
            raise FloatingPointError(f"the loss is not finite at step {step}")
        weights = [x for x in self.run.model.state_dict().values() if x.is_floating_point()]
        if not torch.stack(torch._foreach_norm(weights, math.inf)).isfinite().all():
            raise FloatingPointError("the weights are not finite")
        # The mean of the finite values, because a step that fp16 skips has an infinite gradient.
        means = {name: float(values[values.isfinite()].mean()) for name, values in logged.items()}
        if self.cfg.deficit:
            means["deficit"] = (step - 1) // self.run.steps_per_epoch in self.cfg.deficit_epochs
        return means

    def add_row(self, values: dict[str, float]) -> None:
        step, phase = self.state.step, self.state.stage
        if phase == "main":
            phase = "stable" if self.cfg.schedule == "wsd" else "cosine"
            phase = "warmup" if step <= self.cfg.warmup_steps else phase
        if "effective_rank" in values:
            values = parallel.on_first(lambda: values)  # so that all choose the same best
            rank, width = values["effective_rank"], self.run.encoder.width
            # Healthy runs dip to about 4 of 192 early on. The thesis' collapsed run ended at 8.
            if step and rank < (0.05 * min(width, 192) if step >= 1000 else 1.5):
                self.warn(f"possible collapse at step {step}: rank {rank:.1f} of {width}")
        row = {"step": step, "epoch": math.ceil(step / self.run.steps_per_epoch), "phase": phase}
        row |= {name: float(f"{value:.6g}") for name, value in values.items()}
        self.state.log.append(row | {"seconds": round(time.monotonic() - self.started, 1)})

    # Files

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Take the folder, and go on from what it holds. At the end, mark the run as done."""
        with checkpoints.sole_writer(self.folder), parallel.parting_after_success():
            saved = self.resume()
            if saved and self.state.stage == "done":
                self.save_records({key: saved[key] for key in self.about()})  # if a kill cut it off
                parallel.on_first(lambda: checkpoints.require_final(self.folder, self.cfg))
                note(f"already finished: {self.folder / 'final.pt'}")
                yield
                return
            if self.state.log:
                note(f"resuming from step {self.state.step}")
                self.save_progress()
            try:
                yield
            except FloatingPointError as error:
                when = "" if "step" in str(error) else f" after step {self.state.step}"
                advice = f"{self.folder / 'last.pt'} is the last good checkpoint. Try a lower --lr"
                raise FloatingPointError(f"{error}{when}; {advice}") from error
            self.state.stage = "done"
            self.save_progress()
            note(f"finished: {self.folder / 'final.pt'}")

    def go_on_as_begun(self, folder: Path, settings: dict[str, Any]) -> None:
        """The model was built with today's defaults. Its weights come back with the rest."""
        self.folder = folder
        vars(self.cfg).update(settings)
        self.run.model.cfg = self.cfg
        self.run.encoder.pool = self.cfg.pool
        note(f"{folder} keeps the defaults it began with; for today's, choose another --out")

    def resume(self) -> Checkpoint | None:
        run, cfg = self.run, self.cfg
        given = self.folder, self.method, cfg, run.fingerprint, self.monitored, self.former_name
        if saved := parallel.on_first(lambda: checkpoints.resume(*given)):
            self.method = saved["method"]
            self.restore(saved)
            vars(self.state).update(saved["state"])
        elif cfg.init:  # only now, so that resuming needs neither that file nor a network
            encoders = (m for m in run.model.modules() if isinstance(m, type(run.encoder)))
            pretrained.start(encoders, cfg.init)
        self.started = time.monotonic() - (self.state.log[-1]["seconds"] if saved else 0)
        how = [f"{cfg.n} images", cfg.arch, str(run.device), run.precision]
        if run.compile != "off":
            how.append("compiled, so the first step is slow")
        if parallel.PROCESSES > 1:
            how.append(f"{parallel.PROCESSES} processes")
        note(f"{self.method}: {', '.join(how)} -> {self.folder}")
        return saved

    def rewind(self, stage: str, name: str) -> None:
        """Begin a stage from a checkpoint. The log keeps all of its rows."""
        self.restore(saved := self.load(name))
        self.state.stage = stage
        self.state.step = self.state.first_step = saved["step"]
        note(f"{stage} from step {saved['step']} (epoch {saved['epoch']})")
        self.save_progress()

    def load(self, name: str) -> Checkpoint:
        return parallel.on_first(lambda: checkpoints.load(self.folder / name))

    def copy(self, name: str, new_name: str) -> None:
        checkpoints.save(self.load(name), self.folder / new_name)

    def restore(self, saved: Checkpoint) -> None:
        self.run.model.load_state_dict(saved["model"])
        self.run.opt.load_state_dict(saved["optimizer"])
        if saved["scaler"]:
            self.run.scaler.load_state_dict(saved["scaler"])

    def about(self) -> dict[str, Any]:
        return {"method": self.method, "flags": self.flags, "config": asdict(self.cfg)}

    def save(self, name: str, resumable: bool = True) -> None:
        run = self.run
        checkpoint = {
            **self.about(),
            "step": self.state.step,
            "epoch": math.ceil(self.state.step / run.steps_per_epoch),
            "pool": run.encoder.pool,
            "encoder": run.encoder.state_dict(),
            "model": run.model.state_dict(),
            "fingerprint": run.fingerprint,
            "monitored": self.monitored,
        }
        if resumable:
            checkpoint["optimizer"] = run.opt.state_dict()
            checkpoint["scaler"] = run.scaler.state_dict()
            checkpoint["state"] = vars(self.state)
        checkpoints.save(checkpoint, self.folder / name)

    def save_progress(self) -> None:
        self.last_save = time.monotonic()
        self.save("last.pt")
        self.save_records(self.about())
        self.save_seconds = time.monotonic() - self.last_save

    def save_records(self, about: dict[str, Any]) -> None:
        try:
            checkpoints.save_settings(about, self.folder)
            checkpoints.save_log(self.state.log, self.folder)
        except PermissionError as error:  # on Windows, while a spreadsheet shows the log
            self.warn(f"{error}. last.pt keeps the rows, and this command writes them again")

    def save_progress_within(self, share: float) -> None:
        """Unless saving would then take more than this share of the run's time."""
        if time.monotonic() >= self.last_save + self.save_seconds / share:
            self.save_progress()
