#!/usr/bin/env bash
# Builds the fuzz targets and runs them. See docs/testing.md.
set -euo pipefail

usage() {
    cat <<'END'
usage: tests/fuzz/run.sh [-t SECONDS] [-B FOLDER] [TARGET...]
  -t SECONDS  fuzz each target that long, from where the last such run ended; without it, a short fixed run
  -B FOLDER   build there instead of in build-fuzz/
  TARGET      gguf, safetensors, tokenizers, jinja, grammars, replies or caches; by default all
END
}

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." && pwd)
# shellcheck source=.ci/packages.sh
source "$root/.ci/packages.sh"

# For each target: its longest input in bytes, and the inputs of a short run.
declare -A SIZES=([gguf]="6000 10000" [safetensors]="16000 10000" [tokenizers]="3000 20000" [jinja]="3000 30000"
    [grammars]="2000 10000" [replies]="2000 5000" [caches]="100 2000")

build=$root/build-fuzz
seconds=
targets=()
while (($# > 0)); do
    case $1:$# in
    -[tB]:1) usage >&2 && exit 2 ;;
    -t:*) seconds=$2 && shift ;;
    -B:*) build=$(realpath -m "$2") && shift ;;
    -h:* | --help:*) usage && exit 0 ;;
    *)
        [[ -v SIZES[$1] ]] || { usage >&2 && exit 2; }
        targets+=("$1")
        ;;
    esac
    shift
done
((${#targets[@]} > 0)) || targets=("${!SIZES[@]}")

# This AddressSanitizer does not allow for the random addresses of newer kernels. A container may forbid the cure.
launcher=()
if setarch -R true 2>/dev/null; then launcher=(setarch -R); fi

# A short run must repeat exactly, so it takes the seeds in order, and no hint from compared values, among
# which are addresses.
fuzz() {
    local target=$1 folder=$build/fuzz/$1 max_bytes n_runs options
    read -r max_bytes n_runs <<<"${SIZES[$target]}"
    cd "$folder"
    if [[ -n $seconds ]]; then
        mkdir -p corpus
        options=(-max_total_time="$seconds" -entropic_scale_per_exec_time=1 corpus seeds)
    else
        options=(-runs="$n_runs" -seed=1 -use_cmp=0 -use_memmem=0 -seed_inputs="$(echo seeds/* | tr ' ' ,)")
    fi
    if UBSAN_OPTIONS=print_stacktrace=1 "${launcher[@]}" "$build/bin/fuzz_$target" -dict=dictionary \
        -max_len="$max_bytes" -timeout=25 -malloc_limit_mb=256 -artifact_prefix="$folder/" "${options[@]}" \
        >log 2>&1; then
        echo "$target: $(grep -a DONE log)" | tee passed
    else
        tail -n 100 log
        echo "$target: failed; see $folder/log"
    fi
}

install_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}" "${LINT_PACKAGES[@]}"
cmake -S "$root" -B "$build" --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_COMPILER="clang-$LLVM_VERSION" -DCMAKE_C_FLAGS='-O1 -g1 -DINFER_KEEP_LOOPS' -DINFER_FUZZ=ON \
    -DINFER_SANITIZE=address,undefined -DINFER_GENERIC_LAYER_ONLY=ON -DINFER_BUILD_TESTS=ON -DINFER_CUDA=OFF \
    -DINFER_TEST_CUDA_EMULATION=OFF
"${launcher[@]}" cmake --build "$build" --parallel "$(nproc)" --target fuzzers
PYTHONPATH=$root/tests python3 -B -m fuzz.seeds "$build" "${targets[@]}"

rm -f "$build"/fuzz/*/passed
for target in "${targets[@]}"; do
    while (($(jobs -pr | wc -l) >= $(nproc))); do wait -n || true; done
    fuzz "$target" &
done
wait
for target in "${targets[@]}"; do [[ -f $build/fuzz/$target/passed ]] || exit 1; done
