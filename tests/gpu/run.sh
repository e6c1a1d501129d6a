#!/usr/bin/env bash
# Tests and times the CUDA backend, from inside the folder that bundle.sh made.
set -euo pipefail
bundle=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

usage() {
    cat <<'END'
usage: run.sh [-m MODEL.gguf] [-o FOLDER] [-j N] [-t SECONDS] [STAGE...]

  suites      the op suites, with each set of kernel families
  sanitizer   some of their cases under compute-sanitizer's memcheck and racecheck
  logits      a model's logits against the CPU's, and against a second run
  kernels     the benchmarks of products, MLPs, experts, attention and a step's other costs
  models      `infer bench` on random weights in the shapes of real models

  -m   the model for `logits`, instead of random ones
  -o   where the logs go (gpu-logs)
  -j   how many checks run at once (one for each processor, up to 16)
  -t   the time for all stages (600)

Without a stage, all are run. Random models take up to 5 GB in $TMPDIR.
END
}

model='' logs=gpu-logs n_jobs=$(($(nproc) < 16 ? $(nproc) : 16)) seconds=600
while getopts m:o:j:t:h option; do
    case $option in
    m) model=$OPTARG ;;
    o) logs=$OPTARG ;;
    j) n_jobs=$OPTARG ;;
    t) seconds=$OPTARG ;;
    h) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
    esac
done
shift $((OPTIND - 1))
(($# > 0)) || set -- suites sanitizer logits kernels models
stages=" $* "
[[ $stages =~ ^(\ (suites|sanitizer|logits|kernels|models))+\ $ && "$n_jobs $seconds" =~ ^[1-9][0-9]*\ [1-9][0-9]*$ ]] ||
    { usage >&2 && exit 2; }

export PATH=$bundle/bin:$PATH:/usr/local/cuda/bin
export LD_LIBRARY_PATH=$bundle/lib:${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64
export INFER_CUDA_PLUGIN=${INFER_CUDA_PLUGIN:-$bundle/lib/libinfer-cuda.so}
mkdir -p "$logs"
scratch=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; rm -rf "$scratch"' EXIT
: >"$logs/summary.txt"

# Runs a program until the time is up, if it has not ended before.
limited() {
    ((SECONDS < seconds)) || return 124
    timeout --foreground --kill-after=2 $((seconds - SECONDS)) "$@"
}

# record NAME COMMAND...: keeps its output, and shows the end of it if it fails.
record() {
    local name=$1 start=$SECONDS status=0 verdict
    shift
    "$@" >"$logs/$name.log" 2>&1 || status=$?
    # infer goes on with plainer kernels after a failed self-check, and those are not what is to be judged.
    ! grep -q 'failed the self-check' "$logs/$name.log" || status=1
    case $status in
    0) verdict=passed ;;
    77) verdict=skipped ;;
    124 | 137) verdict='FAILED (out of time)' ;;
    *) verdict=FAILED ;;
    esac
    echo "$name: $verdict, $((SECONDS - start)) s" | tee -a "$logs/summary.txt"
    ((status == 0)) || grep -v '^\[\|^$\|FAILED TEST' "$logs/$name.log" | tail -n 8 || true
}

# Like `record`, but beside the others.
start() {
    while (($(jobs -rp | wc -l) >= n_jobs)); do wait -n || true; done
    record "$@" &
}

# ---- Checks ----

stage_suites() {
    local suite variant shard n_shards
    for suite in matmul attention caches linear experts chains recurrent rows sparse_mlp sparse_weights adapters; do
        for variant in all sm80 blas plain; do
            # cuBLAS has no part in these.
            [[ $variant != blas || $suite != @(attention|caches|recurrent|rows) ]] || continue
            n_shards=1
            [[ $suite != matmul ]] || n_shards=2
            for ((shard = 0; shard < n_shards; shard++)); do
                start "$suite-$variant-$shard" limited env INFER_TEST_LAYER="cuda_$variant" \
                    INFER_TEST_SHARD="$shard/$n_shards" "test_kernels_$suite"
            done
        done
    done
    start runtime limited env INFER_TEST_LAYER=cuda_all test_cuda_runtime
}

# sanitize TOOL SUITE VARIANTS TYPES CASES
sanitize() {
    command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer was not found" && return 77; }
    limited env INFER_TEST_EXACT=1 INFER_TEST_LAYER="$3" INFER_TEST_TYPE="$4" ${5:+"INFER_TEST_CASE=$5"} \
        compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 10 "$bundle/bin/test_kernels_$2"
}

stage_sanitizer() {
    local shapes=tokens_around_the_tiles_of_a_gpu,rows_around_the_bands_of_a_gpu,long_rows_are_split_among_blocks
    local jobs=products_of_one_type_share_a_job,heads_of_every_type
    local maps=products_see_their_input_through_their_maps
    local routes=experts_in_groups_of_any_size,experts_are_chosen_by_score_bias_and_group
    local heads=head_sizes,real_heads_are_normalized_then_turned
    start memcheck-tiles sanitize memcheck matmul cuda_all Q4_0,Q6_K,IQ4_XS "$shapes"
    start memcheck-own sanitize memcheck linear cuda_all,cuda_sm80 W4A8,W4A4,HIGGS3 "$maps"
    start memcheck-others sanitize memcheck matmul cuda_blas F16,Q2_K "$shapes,float_rows_of_any_length"
    start memcheck-linear sanitize memcheck linear cuda_all Q4_K,Q5_0,BF16 "$jobs"
    start memcheck-experts sanitize memcheck experts cuda_all Q4_K,Q5_0,BF16 "$routes,each_expert_has_its_own_biases"
    start memcheck-own-experts sanitize memcheck experts cuda_all W4A4,HIGGS3 experts_see_their_inputs_through_maps
    start memcheck-attention sanitize memcheck attention cuda_all F16 "$heads,long_contexts_are_split"
    start memcheck-caches sanitize memcheck caches cuda_all F16 ''
    start memcheck-recurrent sanitize memcheck recurrent cuda_all F16 head_sizes,tap_counts
    start memcheck-rows sanitize memcheck rows cuda_all Q4_K,IQ2_XS,HIGGS2,F16 ''
    start memcheck-sparse-mlp sanitize memcheck sparse_mlp cuda_all Q4_0,Q4_K ''
    start memcheck-sparse-weights sanitize memcheck sparse_weights cuda_all F16 ''
    start racecheck-sparse-mlp sanitize racecheck sparse_mlp cuda_all Q4_0 ''
    start racecheck-linear sanitize racecheck linear cuda_all Q4_0 "$jobs"
    start racecheck-experts sanitize racecheck experts cuda_all Q4_0 "$routes"
    start racecheck-own sanitize racecheck matmul cuda_all W4A8,W4A4 long_rows_are_split_among_blocks
    # Only in these do the pipelines' buffers come round again.
    start racecheck-tiles sanitize racecheck matmul cuda_all Q4_0,IQ4_NL matrices_of_real_models
    start racecheck-attention sanitize racecheck attention cuda_all F16 long_contexts_are_split
    start racecheck-caches sanitize racecheck caches cuda_all F16 ''
    start racecheck-recurrent sanitize racecheck recurrent cuda_all F16 value_heads_share_key_heads
}

# Prompts, small batches and single tokens take different kernels. --device fails where a GPU cannot be used.
compare_with_cpu() {
    local file=$1 out ids commas batch
    out=$(mktemp -d -p "$scratch")
    ids=$(limited infer tokenize -m "$file" --ids <"$bundle/LICENSE" | tr -d '[] ' | cut -d, -f1-200) || return
    commas=${ids//[^,]/}
    local logits=(limited infer logits -m "$file" --ids "$ids" --act 16 -t $(((n_jobs + 3) / 4)))
    "${logits[@]}" -ngl 0 -o "$out/cpu" || return
    for batch in 512 12 1; do
        "${logits[@]}" --device CUDA0 -ngl 999 -b "$batch" -o "$out/first" || return
        echo -n "$(basename "$file") in batches of $batch: "
        compare_logits "$out/cpu" "$out/first" $((${#commas} + 1)) 1e-3 || return
        "${logits[@]}" --device CUDA0 -ngl 999 -b "$batch" -o "$out/second" || return
        cmp "$out/first" "$out/second" || return
    done
    rm -r "$out"
}

# compare_random_model SHAPE TYPE LAYERS
compare_random_model() {
    limited make_model "$scratch/$1-$2.gguf" "$1" "$2" --layers "$3" || return
    compare_with_cpu "$scratch/$1-$2.gguf" || return
    rm "$scratch/$1-$2.gguf"
}

stage_logits() {
    if [[ -n $model ]]; then
        start logits compare_with_cpu "$model"
    else
        start logits-q4_0 compare_random_model llama-2-7b Q4_0 4
        start logits-q4_k_m compare_random_model llama-3-8b Q4_K_M 4
        start logits-w4a4 compare_random_model llama-2-7b W4A4 2
        start logits-higgs3 compare_random_model llama-2-7b HIGGS3 2
        start logits-experts compare_random_model moe-30b-a3b Q4_K_M 2
    fi
}

# ---- Benchmarks, which have the GPU to themselves ----

show() {
    record "$@"
    cat "$logs/$1.log"
}

stage_kernels() {
    show products limited bench_cuda_products "$INFER_CUDA_PLUGIN" Q4_0,Q4_K 70b 1,4,16,64,512,2048
    show products-int8 limited bench_cuda_products "$INFER_CUDA_PLUGIN" Q4_0 70b 512,2048 8
    show products-tables limited bench_cuda_products "$INFER_CUDA_PLUGIN" NF4,HIGGS4,HIGGS3,HIGGS2 70b 1,512 16 0
    show products-integers limited bench_cuda_products "$INFER_CUDA_PLUGIN" W4A8,W4A4 70b 1,512,2048 0
    show attention limited bench_cuda_attention "$INFER_CUDA_PLUGIN" \
        32,1,128,1,512,1 8,4,128,{1,32},4096,1 8,4,128,1,32768,1 8,4,128,1,{512,4096},{1,4,8} \
        32,1,128,1,0,512 8,4,128,1,{0,8192},2048 \
        1,8,512,1,4096,1 1,{16,128},576,1,4096,1,512 1,16,576,1,0,512,512
    show sparse-mlp limited bench_cuda_mlp "$INFER_CUDA_PLUGIN" Q4_0,Q4_K 1,2,4,8,16,512 0.5
    show sparse-weights limited bench_cuda_mlp "$INFER_CUDA_PLUGIN" \
        Q4_0,Q4_0_BLOCKS8,Q8_0,Q8_0_MASK16,F16_MASK16 1,4,32,512
    show expert-products limited bench_cuda_experts "$INFER_CUDA_PLUGIN" Q4_0,W4A8,BF16 1,512
    show step limited bench_cuda_step "$INFER_CUDA_PLUGIN"
}

# time_random_model SHAPE TYPE [FLAG...]
time_random_model() {
    local file=$scratch/$1-$2.gguf status=0
    limited make_model "$file" "$@" || return
    limited infer bench -m "$file" --device CUDA0 -ngl 999 -p 512 -n 128 || status=$?
    rm "$file"
    return "$status"
}

stage_models() {
    show llama-2-7b time_random_model llama-2-7b Q4_0
    show llama-3-8b time_random_model llama-3-8b Q4_K_M
    show llama-3-8b-w4a4 time_random_model llama-3-8b W4A4
    show experts time_random_model moe-30b-a3b Q4_0 --layers 12
}

# Where no GPU can be used, infer says why.
make_model "$scratch/probe.gguf" tiny Q4_0
limited infer logits -m "$scratch/probe.gguf" --ids 1 --device CUDA0 -t 1 -o "$scratch/probe"

for stage in logits sanitizer suites; do
    [[ $stages != *" $stage "* ]] || "stage_$stage"
done
wait
for stage in kernels models; do
    [[ $stages != *" $stage "* ]] || "stage_$stage"
done

[[ $stages != *" logits "* ]] || grep -h 'mean KL' "$logs"/logits*.log || true
count() { grep -c ": $1" "$logs/summary.txt" || true; }
echo "$(count passed) passed, $(count FAILED) failed and $(count skipped) were skipped in $SECONDS s; see $logs"
(($(count FAILED) == 0)) || exit 1
(($(count passed) > 0)) || exit 77
