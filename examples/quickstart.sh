#!/usr/bin/env bash
# Installs what is missing, builds infer, downloads a small chat model and answers a prompt.
#
#     examples/quickstart.sh ["your prompt"]
set -euo pipefail

CHAT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
FALLBACK_MODEL=openai-community/gpt2

if (($# > 1)) || [[ ${1-} == -h || ${1-} == --help ]]; then
    echo "usage: $0 [\"your prompt\"]" >&2
    exit 2
fi

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=${INFER_BUILD_DIR:-$root/build}
infer=$build/bin/infer
# shellcheck source=.ci/packages.sh
source "$root/.ci/packages.sh"

install_packages "${BUILD_PACKAGES[@]}"

echo "Building in $build" >&2
cmake -S "$root" -B "$build" --log-level=WARNING >/dev/null
cmake --build "$build" --parallel "$(nproc)" --target infer quantize >/dev/null

# The plug-in takes minutes to compile, so only where it would be used.
if nvidia-smi --list-gpus >/dev/null 2>&1; then
    echo "Building the CUDA plug-in" >&2
    cmake --build "$build" --parallel "$(nproc)" --target infer-cuda >/dev/null ||
        echo "It could not be built, so infer will use the CPU. It needs the CUDA Toolkit, with nvcc on the PATH." >&2
fi

# Downloads and converts a model, unless the cache has it.
fetch() {
    echo "Fetching $1" >&2
    "$infer" inspect -hf "$1" >/dev/null
}

if fetch "$CHAT_MODEL"; then
    model=$CHAT_MODEL
    prompt=${1:-Why is the sky blue? Answer in two sentences.}
    n_tokens=256
else
    echo "$CHAT_MODEL cannot be had here. Using $FALLBACK_MODEL, which continues text but does not chat." >&2
    fetch "$FALLBACK_MODEL"
    model=$FALLBACK_MODEL
    prompt=${1:-The sky is blue because}
    n_tokens=64 # it seldom stops by itself
fi

printf '\n> %s\n\n' "$prompt" >&2
"$infer" -hf "$model" -p "$prompt" -n "$n_tokens" --temp 0 --repeat-penalty 1.1 </dev/null
printf '\nNext: %q -hf %s -p "your prompt"\n' "$infer" "$model" >&2
