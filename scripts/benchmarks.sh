#!/usr/bin/env bash
# Every measurement in docs/performance.md. It takes many hours on two cores.
#
#   benchmarks.sh [--quick] [NAME...]
#
#   --quick   little data and scorers of one layer, to check that the benchmarks work
#   NAME      run only the benchmarks whose command starts with NAME
#
# A failure doesn't stop later benchmarks, but makes the exit status 1.
set -uo pipefail
cd "$(dirname "$0")/.." && scripts/setup.sh || exit 2
training_shape=small
if [ "${1:-}" = --quick ]; then
  export EXPOST_QUICK=1
  training_shape=tiny
  shift
fi
benchmarks=(
  stopping.py "stopping.py question --temperatures tune" live.py squad.py agreement.py cascade.py
  "cascade.py --live" quality.py routing_cost.py out_of_distribution.py labelling.py
  active_labels.py soft_labels.py judge_labels.py generative_scorer.py "pairs.py value"
  "pairs.py speed" "context.py --backbone sentence-transformers/all-MiniLM-L6-v2" prefixes.py
  scoring.py "scorer_load.py reads --layers 1" "scorer_load.py memory --layers 2"
  "scorer_load.py fairness --layers 4" "device.py training --shape $training_shape"
  rlhf_overrides.py service.py soak.py live_risk.py "console.py sqlite" "console.py postgres"
  commands.py routes.py
)
exit_status=0 run_count=0
for benchmark in "${benchmarks[@]}"; do
  for prefix in "${@:-}"; do
    [[ $benchmark == "$prefix"* ]] || continue
    echo "== $benchmark"
    start=$SECONDS result=passed run_count=$((run_count + 1))
    # shellcheck disable=SC2086  # Some have arguments.
    .venv/bin/python benchmarks/$benchmark || { result=failed exit_status=1; }
    echo "== $benchmark $result in $((SECONDS - start)) s"
    break
  done
done
((run_count)) || { echo "no benchmark's command starts with: $*" >&2; exit 2; }
exit $exit_status
