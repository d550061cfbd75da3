#!/usr/bin/env bash
# Test and benchmark everything that uses a device, unattended and without a network.
#
#   gpu-check.sh [--quick] [--output DIRECTORY] [--time-limit SECONDS] [STEP...]
#
#   --quick        tiny models and one test file, to check this script on a CPU
#   --output       where results go (default: runs/gpu-check)
#   --time-limit   stop after this many seconds in all; later steps are recorded as "not run"
#   STEP           run only the steps whose name starts with STEP, such as tests or smoke
#
# Each step has a timeout, writes STEP.log and adds a line to summary.tsv. The benchmarks add to
# benchmarks.jsonl. A failure doesn't stop later steps, but makes the exit status 1.
# $PYTHON (default: python3) must have expost's dependencies, trl, openai, pytest and hypothesis.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
output_directory=$root/runs/gpu-check
is_quick=false time_limit=86400 selected_steps=()
while (($#)); do
  case $1 in
    --quick) is_quick=true ;;
    --output) output_directory=${2:?--output needs a directory}; shift ;;
    --time-limit) time_limit=${2:?--time-limit needs a number of seconds}; shift ;;
    -*) sed -n '4,9s/^# \{0,3\}//p' "$0" >&2; exit 2 ;;
    *) selected_steps+=("$1") ;;
  esac
  shift
done
[[ $time_limit =~ ^[0-9]+$ ]] || { echo "--time-limit must be a number of seconds" >&2; exit 2; }
mkdir -p "$output_directory" && output_directory=$(cd "$output_directory" && pwd) || exit 2
cd "$root" || exit 2
# Models are kept in EXPOST_WORK, so that a later run reuses them and the results stay small.
export HF_HUB_OFFLINE=1 PYTHONPATH=$root PYTHONUNBUFFERED=1 EXPOST_WORK=${EXPOST_WORK:-$root/runs}
exit_status=0 step_count=0

is_selected() {
  ((${#selected_steps[@]})) || return 0
  local prefix
  for prefix in "${selected_steps[@]}"; do
    [[ $1 == "$prefix"* ]] && return 0
  done
  return 1
}

# record_result NAME RESULT SECONDS
record_result() {
  step_count=$((step_count + 1))
  printf '%s\t%s\t%s s\n' "$@" | tee -a "$output_directory/summary.tsv"
}

# run_step NAME TIMEOUT PYTHON_ARGUMENTS...
run_step() {
  local name=$1 timeout=$2 start=$SECONDS remaining=$((time_limit - SECONDS)) result=passed
  is_selected "$name" || return 0
  if ((remaining <= 0)); then
    result="not run"
  else
    # SIGINT lets Python stop the servers that it started, and lets pytest report.
    timeout --signal INT --kill-after 15 $((timeout < remaining ? timeout : remaining)) \
      "$python" "${@:3}" >"$output_directory/$name.log" 2>&1 </dev/null
    case $? in
      0) ;;
      124) result="timed out" ;;
      137) result=killed ;;
      *) result=failed ;;
    esac
  fi
  [[ $result == passed ]] || exit_status=1
  record_result "$name" "$result" $((SECONDS - start))
}

# run_tests NAME TIMEOUT PYTEST_ARGUMENTS...
run_tests() {
  run_step "tests-$1" "$2" -m pytest -v --tb=short -p no:cacheprovider "${@:3}"
}

# skip_step NAME REASON
skip_step() {
  if is_selected "$1"; then record_result "$1" "skipped: $2" 0; fi
}

run_step environment 60 -m torch.utils.collect_env

if $is_quick; then
  shapes=(tiny) overhead_shapes=(--generator tiny --scorer tiny)
  run_tests scorer 300 tests/test_attention.py
else
  shapes=(0.4b 1.7b) overhead_shapes=(--generator 8b --scorer 0.4b)
  run_tests scorer 300 tests/test_{attention,scorer,batching,prefixes}.py
  run_tests training 400 tests/test_{training,backbones}.py
  run_tests generator 200 tests/test_generator.py
  run_tests rlhf 400 tests/test_{rlhf,shift_study}.py -k "not smoke"
fi

has_vllm=false
"$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("vllm"))' && has_vllm=true
if $has_vllm; then
  run_tests vllm-pooling 400 tests/test_real.py -k pooling
  model=HuggingFaceTB/SmolLM2-135M-Instruct
  if "$python" -c "import huggingface_hub as h; h.hf_hub_download('$model', 'model.safetensors')" \
    2>/dev/null; then
    run_tests vllm-generator 600 tests/test_real.py -k "vllm and not pooling"
  else
    skip_step tests-vllm-generator "$model is not in the Hugging Face cache"
  fi
else
  skip_step tests-vllm "vLLM is not installed"
fi

for command in train serve rlhf; do
  run_step "smoke-$command" 300 benchmarks/smoke.py "$command"
done

if $has_vllm; then
  run_step benchmark-overhead 540 benchmarks/overhead.py "${overhead_shapes[@]}"
else
  skip_step benchmark-overhead "vLLM is not installed"
fi

for shape in "${shapes[@]}"; do
  for part in scoring training sampling; do
    run_step "benchmark-$shape-$part" 540 benchmarks/device.py "$part" --shape "$shape" \
      --output "$output_directory/benchmarks.jsonl"
  done
done

((step_count)) || { echo "no step's name starts with: ${selected_steps[*]}" >&2; exit 2; }
exit $exit_status
