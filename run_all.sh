#!/usr/bin/env bash
# bash run_all.sh demo        Barlow Twins on generated shapes, then a probe. Offline; a CPU will do
# bash run_all.sh test        the tests; further arguments go to pytest
# bash run_all.sh lint        ruff and mypy
# bash run_all.sh benchmark   a training step, ours beside the Barlow thesis' stack
#
# Each target installs what it lacks into .venv. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")"

# use_python EXTRAS MODULE...: sets $python to one that has the modules, installing them if need be.
use_python() {
  local extras=$1 base=${PYTHON:-python3} venv=.venv/bin/python
  local has='import importlib.metadata as m, importlib.util as u, sys
assert sys.version_info >= (3, 10) and all(map(u.find_spec, sys.argv[1:]))
assert [int(part) for part in m.version("torch").split(".")[:2]] >= [2, 6]'
  shift
  for python in ${PYTHON:-} "$venv" "$base"; do
    if "$python" -c "$has" torch torchvision numpy tqdm "$@" 2>/dev/null; then return; fi
  done
  "$base" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("error: needs Python 3.10+")'
  echo "installing into .venv; torch is a large download" >&2
  "$venv" -m pip --version >/dev/null 2>&1 || "$base" -m venv .venv
  python=$venv
  "$python" -m pip install --disable-pip-version-check --editable ".$extras"
}

demo() {
  use_python ""
  "$python" barlow.py --data shapes --arch micro --image-size 32 --projector-width 256 \
    --batch-size 100 --lr 1e-3 --epochs 24 --eval-every 2 --warmup-steps 50 \
    --min-cooldown-steps 100 --out runs/demo/barlow
  "$python" probe.py runs/demo/barlow/final.pt random --data shapes --out runs/demo/probe.csv
}

target=${1:-}
case $target in
  demo) demo ;;
  test)
    use_python "[test,peers]" pytest
    "$python" -m pytest "${@:2}"
    ;;
  lint)
    use_python "[lint]" ruff mypy tqdm-stubs
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
    ;;
  benchmark)
    use_python "[peers]" lightly transformers
    "$python" -m benchmarks.step "${@:2}"
    ;;
  *)
    sed -n '2,/^set/s/^# \{0,1\}//p' run_all.sh >&2
    exit 2
    ;;
esac
