"""Lets `python extras/simclr.py` import the common.py one folder up, with nothing installed."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
del sys.modules[__name__]
sys.modules[__name__] = importlib.import_module("common")
