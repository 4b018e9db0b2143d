#!/bin/bash
# Everything that needs a card, in under ten minutes. It needs no installation of torchlens itself.
#
#     scripts/gpu_checks.sh FOLDER [STEP ...]
#
# Each step writes FOLDER/STEP.txt as it goes, and is stopped at its own limit or when TIME seconds are up.
# A step that is named may take all the time. SHRINK=128 rehearses them on a machine without a card.
set -u
mkdir -p "${1:?Name a folder for the results.}" && out=$(realpath "$1") && shift
: >"$out/summary.txt"
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
python=${PYTHON:-python3} shrink=${SHRINK:-1} total=${TIME:-570} named=$*

# step NAME LIMIT ARGUMENTS...: run Python, and add a line to the summary.
step() {
    local name=$1 limit=$2 start=$SECONDS left=$((total - SECONDS)) result=skipped
    shift 2
    [[ -z $named || " $named " == *" $name "* ]] || return 0
    [[ -n $named ]] || left=$((limit < left ? limit : left))
    if ((left > 5)); then
        timeout --signal=INT --kill-after=8 "$left" "$python" "$@" >"$out/$name.txt" 2>&1
        case $? in 0) result=passed ;; 124 | 137) result=stopped ;; *) result=FAILED ;; esac
    fi
    echo "$name: $result after $((SECONDS - start)) s" | tee -a "$out/summary.txt"
}

tests=(tests/kernels/test_legendre.py tests/sphere/test_{triton,engines,autograd}.py tests/test_other_device.py
    tests/estimators/test_{reconstructor,engines}.py tests/model/test_layers.py)
workers=$("$python" -c 'import xdist; print("-n 6")' 2>/dev/null)

# These two are not timed, so they share the machine. They leave the kernels compiled for the others.
step accuracy 140 scripts/check_kernels.py accuracy --lmax $((4500 / shrink)) --spins 2 0 --precision single &
OMP_NUM_THREADS=${OMP_NUM_THREADS:-4} step tests 140 -m pytest -v --tb=short --continue-on-collection-errors \
    -p no:cacheprovider $workers -k "not (largest_size and single)" "${tests[@]}" &
wait

step table 130 scripts/benchmark.py --shrink "$shrink" --only large sky --no-errors
step profile 100 scripts/profile_stages.py --shrink "$shrink"
step peers 40 scripts/benchmark.py --shrink $((shrink > 4 ? shrink : 4)) --only transforms --spins 0 2
step campaign "$total" scripts/benchmark_campaign.py --shrink "$shrink" --seconds $((total - SECONDS - 15))
[[ -z $named ]] || step distances "$total" scripts/benchmark.py --shrink "$shrink" --only sky
! grep -q FAILED "$out/summary.txt"
