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

# stage END NAME LINES COMMAND...
# Runs a command until END of the report's 360 parts have passed, so what one stage does not use is
# left to the next. Its output goes to the log, and the lines that match LINES to the summary too.
stage() {
    limit=$(($1 * seconds / 360 - $(date +%s) + start)) name=$2 lines=$3
    shift 3
    printf '\n## %s\n' "$name" | tee -a "$out/log.txt" "$out/summary.txt"
    offset=$(wc -c <"$out/log.txt") began=$(date +%s) status=0
    timeout --kill-after 3 "$((limit > 0 ? limit : 1))" "$@" >>"$out/log.txt" 2>&1 </dev/null || status=$?
    tail -c "+$((offset + 1))" "$out/log.txt" >"$work/output"
    # Neither running no test nor being cut off after a failed one is a pass.
    if grep -qE '^test result: ok. 0 passed| FAILED( |$)' "$work/output"; then status=1; fi
    if grep -qE '^=+ [0-9]+ skipped' "$work/output"; then status=skipped; fi
    case $status in
    0) verdict=passed ;;
    skipped) verdict=SKIPPED ;;
    "$CUT_OFF")
        count=$(grep -cE ' ok$| PASSED|^\[[0-9]' "$work/output" || true)
        verdict="CUT OFF, with $count tests or rows done," failed=1
        ;;
    *) verdict="FAILED with status $status" failed=1 ;;
    esac
    {
        echo "$verdict after $(($(date +%s) - began)) s"
        grep -iE "^skipped|^error|$lines" "$work/output" || true
    } | tee -a "$out/summary.txt"
}

# skip NAME WHY
skip() {
    printf '\n## %s\nSKIPPED: %s\n' "$1" "$2" | tee -a "$out/summary.txt"
}

# test_stage END NAME FILTER...
test_stage() {
    end=$1 name=$2
    shift 2
    stage "$end" "$name" '^test result|FAILED$' "$here/gpu-tests" "$@"
}

# bench_stage END NAME FILE CONTENDERS FILTER
bench_stage() {
    rows="$out/$3.json"
    stage "$1" "$2" '^error' "$here/bench" --device "$device" --suite "$suite" --python python3 \
        --rounds 2 --turn 2 --summary --json "$rows" --contenders "$4" --filter "$5"
    # From the file, so that a run that was cut off has its summary too.
    if [ -f "$rows" ]; then
        "$here/bench" --device "$device" --load "$rows" --summary >>"$out/summary.txt" || failed=1
    fi
    rm -f "$out/$3.rest.json" "$out/$3".*.part
}

# report OUT, with the most important stages first. It fails if any of them fails or is cut off.
report() {
    mkdir -p "$1"
    out=$(cd "$1" && pwd) start=$(date +%s) seconds=${REPORT_SECONDS:-360} failed=0
    if [ -n "$(ls -A "$out")" ]; then
        echo "$out is not empty: name a new folder, so that no earlier report is lost" >&2
        exit 2
    fi
    python3 -m zipfile --extract "$here"/batchnorm-*.whl "$work/python"
    export PYTHONPATH="$work/python" PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 HF_HUB_OFFLINE=1
    {
        echo "# batchnorm $(cat "$here/commit") on $machine, $(date -u +%F)"
        python3 -m pip list 2>/dev/null | grep -iE '^(torch|timm|nvidia-cud(nn|a-nvrtc)[^ ]*) ' || true
    } | tee "$out/summary.txt"

    test_stage 40 "Conformance of the general kernel" conformance::general
    test_stage 65 "Conformance of the pipelined kernel" conformance::pipeline
    test_stage 80 "Conformance of cuDNN" conformance::cudnn
    test_stage 95 "Masks, streams, graphs and the other tests" \
        --skip conformance::general --skip conformance::pipeline --skip conformance::cudnn

    cd "$here/pytorch"
    # Only these files, because the others import packages that the host may lack.
    stage 130 "The PyTorch tests on CUDA" '^FAILED| (passed|failed|skipped).* in ' \
        python3 -m pytest --verbose -m cuda $(grep -l 'mark\.cuda' tests/test_*.py)
    stage 145 "python -m batchnorm check" . python3 -m batchnorm check

    halves='resnet50 .* channels_last bf16 (forward|backward)'
    bench_stage 215 "The suite" general ours,cudnn,torch,floor .
    export BATCHNORM_CUDA_KERNEL=pipeline
    bench_stage 245 "The suite's training on the pipelined kernel" pipeline ours,torch,floor 'ward$'
    unset BATCHNORM_CUDA_KERNEL
    if [ "$device" = cuda ] && python3 -m pip show --quiet nvidia-cudnn-frontend 2>/dev/null; then
        bench_stage 260 "Beside cuDNN's graph API" cudnn_graph ours,cudnn,cudnn_graph "$halves"
    else
        skip "Beside cuDNN's graph API" "it needs a GPU, and the package nvidia-cudnn-frontend"
    fi
    bench_stage 280 "Beside torch.compile" torch_compile ours,torch_compile "$halves"

    # There may be no network, so pretrained weights are used only if they are in the cache.
    network=resnet50.a1_in1k weights=pretrained
    if ! timeout 10 python3 -c "import huggingface_hub as hub
hub.hf_hub_download('timm/$network', 'model.safetensors')" 2>/dev/null; then
        steps="$steps --fresh-weights" weights=fresh
    fi
    stage 330 "Whole training steps, with $weights weights" ' ms ' \
        python3 models.py --networks "$network" --rounds 3 $steps

    if [ "$device" = cuda ] && command -v compute-sanitizer >/dev/null; then
        stage 360 compute-sanitizer 'SUMMARY|^test result' sh "$here/run" sanitize
    else
        skip compute-sanitizer "it needs a GPU, and to be on the PATH"
    fi
    return "$failed"
}

action=${1:-help}
[ $# -eq 0 ] || shift
case $action/$# in
report/1 | rehearse/1)
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    if [ "$action" = report ]; then
        machine=$(nvidia-smi --id=0 --query-gpu=name,driver_version --format=csv,noheader)
        device=cuda suite="$here/suite.tsv"
        steps="--device cuda --ways fuse fuse-over-compile --layouts channels_last channels_first"
    else
        unset BATCHNORM_TEST_GPU
        machine="the emulator, so no time here means anything"
        device=emulator suite="$work/suite.tsv"
        steps="--device cpu --batches 2 --layouts channels_last"
        printf 'group\tshape\tepilogue\tcount\nresnet50\t4,8,16,16\tadd_relu\t1\n' >"$suite"
    fi
    report "$1"
    ;;
test/*)
    "$here/gpu-tests" "$@"
    ;;
sanitize/*)
    if ! command -v compute-sanitizer >/dev/null; then
        echo "SKIPPED: compute-sanitizer, because it is not on the PATH"
        exit 0
    fi
    [ $# -gt 0 ] || set -- memcheck synccheck racecheck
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
    echo "usage: sh $0 report OUT | rehearse OUT | test [FILTER] [--include-ignored]" \
        "| sanitize [TOOL]... | bench [--help]" >&2
    exit 2
    ;;
esac
