# Finding or making a Python with the packages. Sourced by run_all.sh, which sets $root.

# use_python EXTRAS MODULE...: sets $python to one that has the modules, installing them if need be.
use_python() {
  local extras=$1 base=${PYTHON:-python3} venv=$root/.venv/bin/python
  case $OSTYPE in msys* | cygwin*) base=${PYTHON:-python} venv=$root/.venv/Scripts/python.exe ;; esac
  local has='import importlib.metadata as m, importlib.util as u, sys
assert sys.version_info >= (3, 10) and all(map(u.find_spec, sys.argv[1:]))
assert [int(part) for part in m.version("torch").split(".")[:2]] >= [2, 6]'
  shift
  for python in "${PYTHON:-$venv}" "$venv" "$base"; do
    if "$python" -c "$has" torch torchvision numpy tqdm "$@" >/dev/null 2>&1; then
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
