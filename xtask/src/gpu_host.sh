#!/bin/sh
# Runs batchnorm's GPU tests and benchmark, from the executables beside it. It needs an NVIDIA
# driver, and NVRTC and cuDNN 9 from a CUDA toolkit or from the wheels of python3's PyTorch.
set -eu
here=$(dirname "$0")

packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))' 2>/dev/null || true)
export BATCHNORM_CUDA_PATH="${BATCHNORM_CUDA_PATH:-$packages}"
export BATCHNORM_TEST_GPU=1
chmod +x "$here"/gpu-tests "$here"/bench 2>/dev/null || true

action=${1:-help}
[ $# -eq 0 ] || shift
case $action in
test)
    "$here/gpu-tests" "$@"
    ;;
sanitize)
    if ! command -v compute-sanitizer >/dev/null; then
        echo "SKIPPED: compute-sanitizer, because it is not on the PATH"
        exit 0
    fi
    [ $# -gt 0 ] || set -- memcheck racecheck synccheck
    for tool; do
        # cuDNN's own barriers are not ours to check, but the memory that we hand it is.
        only="--kernel-name kne=batchnorm"
        [ "$tool" != memcheck ] || only=
        compute-sanitizer --tool "$tool" --error-exitcode 1 $only \
            "$here/gpu-tests" a_few_cases_of_each_kind_pass
    done
    ;;
bench)
    "$here/bench" --device cuda --python python3 "$@"
    ;;
*)
    echo "usage: sh $0 test [FILTER] [--include-ignored] | sanitize [TOOL]... | bench [--help]" >&2
    exit 2
    ;;
esac
