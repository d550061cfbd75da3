#!/usr/bin/env bash
# new-env.sh DIRECTORY: a virtual environment with uv, on $PYTHON or the Python of .python-version.
set -euo pipefail
version=$(cat "$(dirname "$0")/../.python-version")
python=${PYTHON:-python$version}
if ! command -v "$python" >/dev/null; then
  echo "$python is missing. Install Python $version, or set PYTHON to its path." >&2
  exit 1
fi
# --clear empties the directory, so it is used only on an existing environment.
if [ -e "$1/pyvenv.cfg" ]; then
  "$python" -m venv --clear "$1"
else
  "$python" -m venv "$1"
fi
"$1/bin/pip" install -q uv >&2
