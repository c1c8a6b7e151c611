"""How prepare.py's time and memory grow with a folder of images and its label table.

python -m benchmarks.reading 100 100000
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

PREPARE = Path(__file__).parent.parent / "prepare.py"


def write_set(folder: Path, count: int) -> None:
    """Distinct JPEGs of 16 pixels, and a table with semicolons and bare ids, as Excel saves it."""
    (folder / "images").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for i in range(count):
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/scan_{i:06d}.jpg")
    rows = (f"SCAN_{i:06d};class {i % 10};{i / 7:.2f}\n".replace(".", ",") for i in range(count))
    (folder / "labels.csv").write_text("id;label;dose\n" + "".join(rows), encoding="utf-8-sig")


def measure(count: int) -> dict[str, tuple[float, float]]:
    """CPU seconds and peak gigabytes, of the first start and of one that finds the cache."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        write_set(Path(folder, "set"), count)
        for start in ("first", "cached"):
            command = [sys.executable, str(PREPARE), "set", "--image-size", "16"]
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as child:
                said = child.stderr.read() if child.stderr else ""
                usage = os.wait4(child.pid, 0)[2]
            if f"a label table: {count} train images" not in said:
                sys.exit(said)
            unit = 1e9 if sys.platform == "darwin" else 1e9 / 1024
            found[start] = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit
    return found


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (100, 100_000)):
        for start, (seconds, gigabytes) in measure(count).items():
            print(
                f"{count:>7} images, {start} start: {seconds:5.1f} CPU seconds, {gigabytes:.2f} GB"
            )
