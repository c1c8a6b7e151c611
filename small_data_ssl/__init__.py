"""The support that a student can skip. Imports go one way, down this list.

figures/, scoring/, (common.py), training/, images/, then machine.py, plumbing.py and jobs.py.
"""

import sys
from pathlib import Path

# Installing puts compat/ on the path. This does it for a checkout that is used as it is.
if (_compat := Path(__file__).resolve().parent.with_name("compat")).is_dir():
    sys.path.append(str(_compat))
