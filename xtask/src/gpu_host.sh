#!/bin/sh
# Runs batchnorm's GPU tests and benchmarks, from the files beside it. It needs an NVIDIA driver,
# and NVRTC and cuDNN 9 from a CUDA toolkit or from the wheels of python3's PyTorch.
set -eu
here=$(cd "$(dirname "$0")" && pwd)

packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))' 2>/dev/null || true)
export BATCHNORM_CUDA_PATH="${BATCHNORM_CUDA_PATH:-$packages}"
export BATCHNORM_TEST_GPU=1
chmod +x "$here"/gpu-tests "$here"/bench 2>/dev/null || true

# The exit status of a command that `timeout` has ended.
CUT_OFF=124

# Lines that fail a stage whatever its status: no test ran, one failed before the stage was cut off,
# or a peer crashed.
FAULTS='^test result: ok. 0 passed|^=+ [0-9]+ skipped| FAILED( |$)| calls, [1-9][0-9]* failures'
FAULTS="$FAULTS|the process of .* ended"

SANITIZERS="memcheck synccheck racecheck"

is_chosen() {
    echo "$1" | grep -qiE "$chosen"
}

# stage END NAME LINES COMMAND...
# Runs a command until END of the report's 360 parts have passed, so what one stage does not use is
# left to the next. Its output goes to $log, and the lines that match LINES to the summary too.
stage() {
    limit=$(($1 * seconds / 360 - $(date +%s) + start)) name=$2 lines=$3
    shift 3
    is_chosen "$name" || return 0
    printf '\n## %s\n' "$name" >>"$log"
    offset=$(wc -c <"$log") began=$(date +%s) status=0 output=$(mktemp -p "$work")
    timeout --kill-after 3 "$((limit > 0 ? limit : 1))" "$@" >>"$log" 2>&1 </dev/null || status=$?
    tail -c "+$((offset + 1))" "$log" >"$output"
    if grep -qE "$FAULTS" "$output"; then status=1; fi
    case $status in
    0) verdict=passed ;;
    "$CUT_OFF")
        count=$(grep -cE ' ok$| PASSED|^\[[0-9]' "$output" || true)
        verdict="CUT OFF, with $count tests, parts or rows done,"
        ;;
    *) verdict="FAILED with status $status" ;;
    esac
    found=$(grep -E "^[Ss]kipped|^[Ee]rror|$FAULTS|$lines" "$output" | head -n 40)
    say "$name" "$verdict after $(($(date +%s) - began)) s" "$found"
}

# say NAME LINE..., in one write, because stages may end together.
say() {
    printf '\n## %s\n' "$(printf '%s\n' "$@")" | tee -a "$out/summary.txt"
}

# test_stage END NAME FILTER...
test_stage() {
    end=$1 name=$2
    shift 2
    stage "$end" "$name" '^test result' "$here/gpu-tests" "$@"
}

# bench_stage END NAME FILE CONTENDERS FILTER
bench_stage() {
    rows="$out/$3.json"
    stage "$1" "$2" '^Caused by' "$here/bench" --device "$device" --suite "$suite" --python python3 \
        --rounds 2 --turn 2 --summary --json "$rows" --contenders "$4" --filter "$5"
    # From the file, so that a run that was cut off has its summary too.
    if [ -f "$rows" ]; then
        "$here/bench" --device "$device" --load "$rows" --summary >>"$out/summary.txt" ||
            say "$2: its summary" FAILED
    fi
    rm -f "$out/$3.rest.json" "$out/$3".*.part
}

# steps_stage END NAME OPTION...
steps_stage() {
    end=$1 name=$2
    shift 2
    stage "$end" "$name, with $weights weights" ' ms ' \
        python3 models.py --device "$torch_device" --networks "$network" --rounds 3 $steps "$@"
}

check_results() {
    # Most of their time goes into compiling on one core, so they run beside the others. Only these
    # files are named, because the rest import packages that the host may lack.
    (
        log=$out/pytorch.txt
        stage 150 "The PyTorch tests on CUDA" '^SKIPPED| (passed|failed).* in ' \
            python3 -m pytest --verbose -m cuda $(grep -l 'mark\.cuda' tests/test_*.py)
    ) &
    test_stage 100 "Conformance of the general kernel" conformance::general
    test_stage 120 "Conformance of the pipeline" conformance::pipeline
    test_stage 130 "Conformance of cuDNN" conformance::cudnn
    test_stage 145 "Masks, streams, graphs and the other tests" \
        --skip conformance::general --skip conformance::pipeline --skip conformance::cudnn
    cudnn=$packages/nvidia/cudnn/lib/libcudnn.so.9
    if [ "$device" = cuda ] && [ -f "$cudnn" ]; then
        stage 150 "cuDNN in a process that has PyTorch's copy" '^test result' \
            env LD_PRELOAD="$cudnn" "$here/gpu-tests" a_captured_step
    else
        say "cuDNN in a process that has PyTorch's copy" "SKIPPED: it needs a GPU, and $cudnn"
    fi
    wait
}

# Nothing else runs on the GPU meanwhile.
measure_speed() {
    stage 165 "python -m batchnorm check" . python3 -m batchnorm check $check
    bench_stage 225 "The suite on the general kernel" general ours,cudnn,torch,floor .
    (
        export BATCHNORM_CUDA_KERNEL=pipeline
        bench_stage 250 "The suite's training on the pipeline" pipeline ours,torch,floor 'ward$'
    )
    # These two peers compile for each row.
    few='resnet50 [0-9]+x(256x14x14|512x28x28|8x16x16) (add_)?relu channels_last bf16 (for|back)ward'
    if [ "$device" = cuda ] && python3 -c 'import cudnn' 2>/dev/null; then
        bench_stage 265 "Beside cuDNN's graph API" cudnn_graph ours,cudnn,cudnn_graph "$few"
    else
        say "Beside cuDNN's graph API" "SKIPPED: it needs a GPU, and the package nvidia-cudnn-frontend"
    fi
    bench_stage 285 "Beside torch.compile" torch_compile ours,torch_compile "$few"

    # There may be no network, so pretrained weights are used only if they are in the cache.
    network=resnet50.a1_in1k weights=pretrained
    if ! python3 -c "import huggingface_hub as hub
hub.hf_hub_download('timm/$network', 'model.safetensors')" 2>/dev/null; then
        steps="$steps --fresh-weights" weights=fresh
    fi
    steps_stage 310 "Whole training steps" --layouts channels_last channels_first
    (
        export BATCHNORM_CUDA_KERNEL=pipeline BATCHNORM_CUDA_RELU_MASK=1
        steps_stage 345 "Whole training steps on the pipeline" --layouts channels_last --ways $ways
    )
}

sanitize() {
    if [ "$device" != cuda ] || ! command -v compute-sanitizer >/dev/null; then
        say compute-sanitizer "SKIPPED: it needs a GPU, and to be on the PATH"
        return
    fi
    for tool in $SANITIZERS; do
        (
            log=$work/$tool.txt
            stage 360 "compute-sanitizer's $tool" 'SUMMARY|^test result' sh "$here/run" sanitize "$tool"
            cat "$log" >>"$out/log.txt" 2>/dev/null || true
        ) &
    done
    wait
}

# report OUT [STAGES], with the most important first. It fails if any of them fails or is cut off.
report() {
    mkdir -p "$1"
    out=$(cd "$1" && pwd) chosen=${2:-.} start=$(date +%s)
    log=$out/log.txt
    if [ -n "$(ls -A "$out")" ]; then
        echo "$out is not empty: name a new folder, so that no earlier report is lost" >&2
        exit 2
    fi
    export PYTHONPATH="$work/python" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
    export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
    for wheel in "$here"/*.whl; do
        python3 -m zipfile --extract "$wheel" "$PYTHONPATH"
    done
    {
        echo "# batchnorm $(cat "$here/commit") on $machine, $(date -u +%F)"
        python3 -m pip list 2>/dev/null | grep -iE '^(torch|timm|nvidia.cud(nn|a.nvrtc)[^ ]*) ' || true
    } | tee "$out/summary.txt"

    cd "$here/pytorch"
    check_results
    measure_speed
    sanitize
    grep -q '^passed' "$out/summary.txt" && ! grep -qE '^(FAILED|CUT OFF)' "$out/summary.txt"
}

action=${1:-help}
[ $# -eq 0 ] || shift
case $action/$# in
report/[12] | rehearse/[12])
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    if [ "$action" = report ]; then
        machine=$(nvidia-smi --id=0 --query-gpu=name,driver_version --format=csv,noheader)
        device=cuda torch_device=cuda suite="$here/suite.tsv" seconds=${REPORT_SECONDS:-360}
        check= steps= ways="fuse fuse-over-compile"
    else
        unset BATCHNORM_TEST_GPU
        # On a busy machine, threads that wait for each other would take most of the time.
        export BATCHNORM_TEST_DEVICE=cpu OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
        machine="the emulator, so no time here means anything"
        # So much time that the machine's load decides nothing.
        device=emulator torch_device=cpu suite="$work/suite.tsv" seconds=${REPORT_SECONDS:-1000000}
        check="--batch 2" steps="--batches 2" ways=fuse
        printf 'group\tshape\tepilogue\tcount\nresnet50\t4,8,16,16\tadd_relu\t1\n' >"$suite"
    fi
    report "$@"
    ;;
test/*)
    "$here/gpu-tests" "$@"
    ;;
sanitize/*)
    if ! command -v compute-sanitizer >/dev/null; then
        echo "SKIPPED: compute-sanitizer, because it is not on the PATH"
        exit 0
    fi
    [ $# -gt 0 ] || set -- $SANITIZERS
    for tool; do
        # cuDNN's own barriers are not ours to check, but the memory that we hand it is.
        only="--kernel-name kne=batchnorm --kernel-name kne=pack_mask"
        [ "$tool" != memcheck ] || only=
        compute-sanitizer --tool "$tool" --error-exitcode 1 $only "$here/gpu-tests" a_few_cases
    done
    ;;
bench/*)
    "$here/bench" --device cuda --python python3 "$@"
    ;;
*)
    echo "usage: sh $0 report OUT [STAGES] | rehearse OUT [STAGES]" \
        "| test [FILTER] [--include-ignored] | sanitize [TOOL]... | bench [--help]" >&2
    exit 2
    ;;
esac
