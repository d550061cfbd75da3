#!/usr/bin/env bash
# Install the committed tree as a user would, outside the checkout, and use it there. Needs uv.
#
#   check-install.sh extras    every extra resolves together
#   check-install.sh oldest    a wheel with the oldest versions that we declare: the tests
#   check-install.sh wheel     a wheel with the newest versions: the demo and the smoke study
#   check-install.sh git       the same from a git URL
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
git clone -q "$root" source

install_packages() {
  source/scripts/new-env.sh env
  env/bin/pip install -q "$@"
  env/bin/pip check
}
build_wheel() {
  uv build -q --wheel --out-dir . source >&2
  echo "$work_directory"/expost-*.whl
}
run_examples() {
  env/bin/expost study source/configs/study-smoke.yaml --out study
  env/bin/expost demo "$@"
}

case ${1:-} in
  extras) uv pip compile -q source/pyproject.toml --all-extras --python-version "$(cat source/.python-version)" \
    | grep -E '^(torch|tr|vllm)' ;;
  oldest)
    sed -nE 's/.*"([a-z0-9-]+)(\[[a-z]+\])?>=([0-9.]+).*/\1==\3/p' source/pyproject.toml > oldest.txt
    install_packages -c oldest.txt "$(build_wheel)[trl,mauve,postgres]" httpx2 hypothesis openai pytest-xdist tensorboard
    rm -r source/expost
    cd source
    PATH=$work_directory/env/bin:$PATH OMP_NUM_THREADS=1 pytest -q -n 2 --dist loadfile "${@:2}"
    ;;
  wheel) install_packages "$(build_wheel)[trl]"; run_examples "${@:2}" ;;
  git) install_packages "expost[trl] @ git+file://$work_directory/source"; run_examples "${@:2}" ;;
  *) sed -n '4,7s/^#  *//p' "$0" >&2; exit 2 ;;
esac
