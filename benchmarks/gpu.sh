#!/bin/sh
# What only a GPU can show: sh benchmarks/gpu.sh PACS OUT [STEP...]
# The time limits add up to under 30 minutes, and to under 10 for each step. They leave no time to download weights.
# Each result is saved as it comes. A part that fails or runs out of time stops no other, and the same command goes on.
all="tests speed auto site fnn tafcal" # site takes the models that auto made
pacs=${1:?give the folder of PACS} out=${2:?give a folder for the results} status=0
shift 2
steps=${*:-$all}
for step in $steps; do
    case " $all " in *" $step "*) ;; *) echo "There is no step $step: choose from $all." >&2 && exit 2 ;; esac
done
mkdir -p "$out"

part() {
    name=$1 seconds=$2
    shift 2
    timeout "$seconds" python "$@" >"$out/$name.txt" 2>&1 && return
    echo "$name failed or ran out of time: see $out/$name.txt"
    status=1
    return 1
}

# One small run leaves a card waiting for its host, so four share it.
recipe() {
    title=$1 limit=$2 processes=
    shift 2
    for share in 1 2 3 4; do
        part "$title-$share" "$limit" -m farfield reproduce "$title" --data "$pacs" --out "$out/$title" \
            --share $share/4 "$@" &
        processes="$processes $!"
    done
    for process in $processes; do wait "$process" || status=1; done
    part "$title" 20 -m farfield report "$out/$title"
}

step_tests() {
    part tests 170 -m pytest -n 4 tests/test_cuda.py
}

step_speed() {
    part features 50 benchmarks/features.py --pictures 512
    part layer 20 benchmarks/layer.py
    part step 25 benchmarks/step.py --methods erm,tafcal --batch-size 64
    part compiled 100 benchmarks/step.py --methods erm,tafcal --batch-size 64 --compile
}

step_auto() {
    part data 20 benchmarks/gpu_data.py "$pacs" "$out/data"
    part auto-classes 160 -m farfield auto "$pacs" --target sketch --minutes 1.5 --out "$out/auto-classes"
    for kind in masks scans; do
        part "auto-$kind" 85 -m farfield auto "$out/data/$kind" --target new --minutes 1 --out "$out/auto-$kind"
    done
}

adapt() {
    part "adapt-$2" 45 -m farfield adapt "$out/auto-$1" "$out/data/$2.csv" --minutes 0.4 --out "$out/adapt-$2"
}

step_site() {
    adapt classes sketch
    adapt classes sketch-labelled
    adapt masks masks-labelled
    adapt scans scans-labelled
    part serve 70 benchmarks/serve.py "$out/auto-classes" "$pacs" --device auto --requests 200 --rounds 1
}

step_fnn() {
    recipe fnn-pacs-small 160 --seeds 3
    recipe fnn-pacs-resnet50 170 --seeds 1 --epochs 2
}

step_tafcal() {
    recipe tafcal-pacs-resnet18 430 --seeds 1
}

for step in $steps; do
    echo "Step $step"
    "step_$step"
done
exit $status
