#!/usr/bin/env bash
# Finds a Python with the packages, or installs them into .venv, and then hands over.
#
#   bash run_all.sh [jobs] [TARGET]   to python -m experiments, whose targets are below
#   bash run_all.sh test [--all] | lint | benchmark | gpu-check
#
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root

# use_python EXTRAS MODULE...: sets $python to one that has the modules, installing them if need be.
use_python() {
  local extras=$1 base=${PYTHON:-python3} venv=$root/.venv/bin/python
  case $OSTYPE in msys* | cygwin*) base=${PYTHON:-python} venv=$root/.venv/Scripts/python.exe ;; esac
  local has='import importlib.metadata as m, importlib.util as u, sys
assert sys.version_info >= (3, 10) and all(map(u.find_spec, sys.argv[1:]))
assert [int(part) for part in m.version("torch").split(".")[:2]] >= [2, 6]'
  shift
  for python in "${PYTHON:-$venv}" "$venv" "$base"; do
    if "$python" -c "$has" torch torchvision numpy tqdm charset_normalizer "$@" >/dev/null 2>&1; then
      python=$("$python" -c 'import sys; print(sys.executable, end="")')
      return
    fi
  done
  "$base" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("error: needs Python 3.10+")'
  echo "installing into .venv; torch is a large download" >&2
  "$venv" -m pip --version >/dev/null 2>&1 || "$base" -m venv "$root/.venv"
  python=$venv
  "$python" -m pip install --disable-pip-version-check --editable "$root$extras" >&2
}

case "$* " in
  "-h "* | "--help "* | "help "*) # with nothing installed
    sed -n '2,/^set/s/^# \{0,1\}//p' "$root/run_all.sh"
    sed -e '1,2d' -e '/^"""/,$d' "$root/experiments/__main__.py"
    ;;
  "test "*)
    use_python "[test,peers]" pytest xdist matplotlib
    cd "$root"
    exec "$python" -m pytest -n 2 --dist worksteal "${@:2}"
    ;;
  "lint "*)
    use_python "[lint]" ruff mypy tqdm-stubs matplotlib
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
    use_python "[plot,pretrained,tiff]" matplotlib
    exec "$python" -m experiments "$@"
    ;;
  *)
    use_python "[plot]" matplotlib
    exec "$python" -m experiments ${1+"$@"} # bash 3.2 takes an empty "$@" for unset
    ;;
esac
