#!/bin/bash
# Everything that needs a card, in under ten minutes. It needs no network, and installs nothing.
#
#     scripts/gpu_checks.sh [--wheels FOLDER] [--reference FOLDER] RESULTS [STEP ...]
#
# --wheels      the packages of scripts/gpu_wheels.txt, for a Python that lacks them
# --reference   the stored results of other codes, which the tests then compare with too
#
# Each step writes RESULTS/STEP.txt as it goes, and is stopped at its own limit or when TIME seconds are up.
# A step that is named may take all the time. SHRINK=160 rehearses them on a machine without a card.
set -u
steps="accuracy tests masked table profile peers campaign distances"
python=${PYTHON:-python3} shrink=${SHRINK:-1} total=${TIME:-570} wheels='' reference=''

refuse() {
    echo "$*" >&2
    exit 2
}

while [[ ${1:-} == -* ]]; do
    case $1 in
        --wheels | --reference) [[ -d ${2:-} ]] || refuse "$1 needs a folder, and '${2:-}' is none." ;;
        *) refuse "There is no option $1. There are --wheels and --reference." ;;
    esac
    printf -v "${1#--}" %s "$(realpath "$2")"
    shift 2
done
(($#)) || refuse "Name a folder for the results."
for name in "${@:2}"; do
    [[ " $steps " == *" $name "* ]] || refuse "There is no step '$name'. There are: $steps."
done
mkdir -p "$1" || exit
out=$(realpath "$1") named=${*:2}
cd "$(dirname "$0")/.." || exit

site=$(mktemp -d) || exit
trap 'rm -rf "$site"' EXIT
if [[ -n $wheels ]]; then
    for wheel in "$wheels"/*.whl; do
        "$python" -m zipfile -e "$wheel" "$site" || refuse "$wheel cannot be unpacked."
    done
fi
export PYTHONPATH=$PWD:$PWD/kernels:$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

machine=$("$python" -c '
import ducc0, healpy, pydantic, torch, triton
card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no card"
print(f"{card}; torch {torch.__version__}; Triton {triton.__version__}")
') || refuse "$python lacks a package. See scripts/gpu_wheels.txt and --wheels."
interpret=0
if [[ $machine == "no card"* ]]; then
    ((shrink > 1)) || refuse "torch sees no card. To rehearse without one, set SHRINK=160."
    interpret=1
fi
echo "$machine" | tee "$out/summary.txt"

# step NAME LIMIT ARGUMENTS...: run Python, and add a line to the summary.
step() {
    local name=$1 limit=$2 start=$SECONDS left=$((total - SECONDS)) result="not started"
    shift 2
    [[ -z $named || " $named " == *" $name "* ]] || return 0
    [[ -n $named ]] || left=$((limit < left ? limit : left))
    if ((left > 20)); then
        timeout --signal=INT --kill-after=8 "$left" "$python" "$@" >"$out/$name.txt" 2>&1
        case $? in 0) result=passed ;; 124 | 137) result=stopped ;; *) result=FAILED ;; esac
    fi
    # A measurement that is cut short keeps its rows, but a check that is incomplete has not passed.
    if [[ $name == accuracy || $name == tests ]]; then
        [[ $result == passed ]] && grep -q ^SKIPPED "$out/$name.txt" && result="with skipped tests"
        [[ $result == passed || $result == FAILED ]] || result="FAILED, $result,"
    fi
    echo "$name: $result after $((SECONDS - start)) s" | tee -a "$out/summary.txt"
}

tests=(tests/kernels/test_legendre.py tests/sphere/test_{triton,engines,autograd,patch}.py
    tests/estimators/test_{reconstructor,engines,patch}.py tests/model/test_layers.py tests/test_other_device.py)
if [[ -n $reference ]]; then
    export TORCHLENS_REFERENCE=$reference
    tests+=(tests/estimators/test_reference.py)
fi
workers=$(($(env -u OMP_NUM_THREADS nproc) / 2))
"$python" -c 'import xdist' 2>/dev/null && tests+=(-n $((workers < 6 ? workers : 6)))

# These two are not timed, so they share the machine. They leave the kernels compiled for the others.
TRITON_INTERPRET=$interpret step accuracy 220 scripts/check_kernels.py accuracy --lmax $((4500 / shrink)) \
    --spins 2 0 --precision single &
OMP_NUM_THREADS=${OMP_NUM_THREADS:-4} step tests 220 -m pytest -v --tb=short --continue-on-collection-errors \
    -p no:cacheprovider -k "not (largest_size and single)" "${tests[@]}" &
wait

# Shrunk further, the deep field has too few modes to pass the checks of its input.
step masked 180 scripts/benchmark_masked.py sky --shrink $((shrink < 64 ? shrink : 64)) --masks wide deep
step table 130 scripts/benchmark.py --shrink "$shrink" --only large sky --no-errors
step profile 100 scripts/profile_stages.py --shrink "$shrink"
step peers 40 scripts/benchmark.py --shrink $((shrink > 4 ? shrink : 4)) --only transforms --spins 0 2
step campaign "$total" scripts/benchmark_campaign.py --shrink "$shrink" --seconds $((total - SECONDS - 15))
[[ -z $named ]] || step distances "$total" scripts/benchmark.py --shrink "$shrink" --only sky
! grep -q FAILED "$out/summary.txt"
