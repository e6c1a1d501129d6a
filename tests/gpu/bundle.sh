#!/usr/bin/env bash
# Builds a folder that tests and times the CUDA backend on a machine that has only glibc, the driver and CUDA.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

if (($# == 0)) || [[ $1 == -* ]]; then
    echo "usage: tests/gpu/bundle.sh FOLDER [CMAKE_OPTION...]; the build goes to \$BUILD, or else build-gpu/" >&2
    exit 2
fi
bundle=$1
shift
build=${BUILD:-$root/build-gpu}
if [[ -e $bundle && ! -e $bundle/lib/libinfer-cuda.so && -n $(ls -A "$bundle") ]]; then
    echo "bundle.sh: $bundle is neither empty nor a bundle" >&2
    exit 1
fi

cmake -S "$root" -B "$build" --log-level=WARNING -DINFER_BUILD_TESTS=ON "$@"
if ! grep -q '^CMAKE_CUDA_COMPILER:[A-Z]*=/' "$build/CMakeCache.txt"; then
    echo "bundle.sh: nvcc was not found; put it on the PATH, or name it with -DCMAKE_CUDA_COMPILER" >&2
    exit 1
fi
cmake --build "$build" --target gpu_bundle --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

mkdir -p "$bundle"/{bin,lib}
while IFS=$'\t' read -r file place; do
    strip -o "$bundle/$place" "$file"
done <"$build/tests/gpu/contents.txt"
# cmocka has no archive, and OpenMP's cannot go into a plug-in. CUDA itself needs the C++ runtime.
ldd "$bundle"/bin/* "$bundle/lib/libinfer-cuda.so" |
    awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|cu.*|stdc\+\+|gcc_s)\.so/ { print $3 }' | sort -u |
    xargs cp --dereference --target-directory "$bundle/lib"
cp "$root/tests/gpu/run.sh" "$bundle"
cp "$root/LICENSE" "$bundle"
echo "$bundle has $(du -sm "$bundle" | cut -f1) MB. Copy it to the machine with the GPU, and start its run.sh."
