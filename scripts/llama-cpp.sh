#!/usr/bin/env bash
# A real llama.cpp server with SmolLM2-135M-Instruct, for tests. It needs micromamba.
#
#   llama-cpp.sh serve [PORT]     a generator at http://127.0.0.1:PORT/v1
#   llama-cpp.sh install
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
env=${EXPOST_LLAMA_CPP_ENV:-$root/.venv-llama-cpp}
python=${PYTHON:-$root/.venv/bin/python}
model=$env/model.gguf

install_server() {
  if [ ! -x "$env/bin/llama-server" ]; then
    micromamba create -y -q -p "$env" --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
  fi
  if [ ! -e "$model" ]; then
    "$python" -m pip install -q --upgrade --no-deps --target "$env/converter" gguf==0.19.0
    PYTHONPATH=$env/converter "$python" "$root/scripts/convert_to_gguf.py" "$model.partial"
    mv "$model.partial" "$model"
  fi
} >&2

case ${1:-} in
  serve)
    install_server
    exec "$env/bin/llama-server" --model "$model" --host 127.0.0.1 --port "${2:-8012}" \
      --ctx-size 2048 --threads "${OMP_NUM_THREADS:--1}" --slots ;;
  install) install_server ;;
  *) sed -n '4,5s/^#  *//p' "$0" >&2; exit 2 ;;
esac
