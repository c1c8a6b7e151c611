#!/usr/bin/env bash
# Finds a Python with the packages, or installs them into .venv, and then hands over.
#
#   bash run_all.sh [jobs] [TARGET]   to python -m experiments, whose targets are below
#   bash run_all.sh test [--all] | lint | benchmark | gpu-check
#
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root

# use_python EXTRAS PACKAGE...: sets $python to one that has the packages, installing if need be.
use_python() {
  local extras=$1 base=${PYTHON:-python3} venv=$root/.venv/bin/python
  case $OSTYPE in msys* | cygwin*) base=${PYTHON:-python} venv=$root/.venv/Scripts/python.exe ;; esac
  local has='import importlib.metadata as m, re, sys
least = dict(re.findall(r"([\w-]+)>=([0-9.]+)", open(sys.argv[1], encoding="utf-8").read()))
parts = lambda version: [*map(int, re.findall("[0-9]+", version))]
assert all(parts(m.version(name)) >= parts(least.get(name, "0")) for name in sys.argv[2:])
sys.stdout.buffer.write(sys.executable.encode(errors="surrogateescape"))'
  local needed="torch torchvision pillow filelock charset-normalizer numpy tqdm ${*:2}"
  for python in "${PYTHON:-$venv}" "$venv" "$base"; do
    python=$("$python" -c "$has" "$root/pyproject.toml" $needed 2>/dev/null) && return
  done
  "$base" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("error: needs Python 3.10+")'
  echo "installing into .venv; torch, if it is missing, is a large download" >&2
  python=$venv
  if ! "$venv" -m pip --version >/dev/null 2>&1; then
    if "$base" -c 'import torch' 2>/dev/null || ! "$base" -c 'import ensurepip' 2>/dev/null; then
      "$base" -m venv --without-pip "$root/.venv" # it borrows the pip and any torch that are there
      "$base" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
        >"$("$venv" -X utf8 -c 'import sysconfig; print(sysconfig.get_path("purelib"), end="")')/base.pth"
    else "$base" -m venv "$root/.venv"; fi
  fi
  "$venv" -m pip install --disable-pip-version-check --editable "$root$extras" >&2 ||
    { echo "error: could not install. In a Python with pip: pip install -e '$root$extras'" >&2 && exit 1; }
}

case "$* " in
  "-h "* | "--help "* | "help "*) # with nothing installed
    sed -n '2,/^set/s/^# \{0,1\}//p' "$root/run_all.sh"
    sed -e '1,2d' -e '/^"""/,$d' "$root/experiments/__main__.py"
    ;;
  "test "*)
    use_python "[test,peers]" pytest pytest-xdist matplotlib
    cd "$root"
    exec "$python" -m pytest -n 2 --dist worksteal "${@:2}"
    ;;
  "lint "*)
    use_python "[lint]" ruff mypy types-tqdm matplotlib
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    exec "$python" -m mypy
    ;;
  "benchmark "*)
    use_python "[peers]" lightly timm transformers
    cd "$root"
    exec "$python" -m benchmarks.speed "${@:2}"
    ;;
  "gpu-check "*)
    use_python "[test,peers]" pytest lightly timm transformers
    exec "$python" -m benchmarks.gpu_check --data "${DATA:-tiny-imagenet}" "${@:2}"
    ;;
  "own "* | "jobs own "*)
    use_python "[plot,pretrained,tiff]" matplotlib timm tifffile imagecodecs
    exec "$python" -m experiments "$@"
    ;;
  *)
    use_python "[plot]" matplotlib
    exec "$python" -m experiments ${1+"$@"} # bash 3.2 takes an empty "$@" for unset
    ;;
esac
