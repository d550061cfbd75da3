#!/usr/bin/env bash
# Set up if necessary, and run the demo.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/expost" demo "$@"
