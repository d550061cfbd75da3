#!/usr/bin/env bash
# Install expost and the pinned versions of its dependencies into .venv, unless it is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."
expected_checksum=$(cat .python-version requirements.txt pyproject.toml | cksum)
[ "$(cat .venv/installed 2>/dev/null)" = "$expected_checksum" ] && exit

echo "Installing into .venv. This takes a few minutes, once." >&2
scripts/new-env.sh .venv
.venv/bin/uv pip install -q --python .venv -r requirements.txt -e . >&2
echo "$expected_checksum" > .venv/installed
