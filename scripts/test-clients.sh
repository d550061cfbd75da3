#!/usr/bin/env bash
# Run tests/clients: third-party clients and schemathesis against the service. Arguments go to pytest.
# The clients are large and pin conflicting versions, so they get an environment of their own.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=${EXPOST_CLIENTS_ENV:-.venv-clients}
if [ -z "${EXPOST_PYTHON:-}" ]; then
  scripts/setup.sh
  export EXPOST_PYTHON=$PWD/.venv/bin/python
fi
if [ ! -x "$environment/bin/pytest" ]; then
  scripts/new-env.sh "$environment"
  "$environment/bin/uv" pip install -q --python "$environment" --group clients
fi
exec "$environment/bin/pytest" --confcutdir tests/clients tests/clients "$@"
