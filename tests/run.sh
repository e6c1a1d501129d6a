#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests. See docs/testing.md.
set -euo pipefail

usage() {
    cat <<'END'
usage: tests/run.sh [--full] [--native] [-R PATTERN] [-B FOLDER] [-DNAME=VALUE...]
  --full        also run the slow suites, after installing their oracles (several GB) into .venv-oracles
  --native      build and test only the kernel layers that this machine runs, and emulate only the GPU
  -R PATTERN    run only the suites whose names match
  -B FOLDER     build there instead of in build/
  -DNAME=VALUE  pass to CMake, such as -DINFER_SANITIZE=address,undefined
END
}

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
# shellcheck source=.ci/packages.sh
source "$root/.ci/packages.sh"

build=$root/build
full=false
native=false
cmake_options=()
ctest_options=()
while (($# > 0)); do
    case $1:$# in
    --full:*) full=true ;;
    --native:*) native=true ;;
    -D?*) cmake_options+=("$1") ;;
    -[BR]:1) usage >&2 && exit 2 ;;
    -B:*) build=$2 && shift ;;
    -R:*) ctest_options+=(-R "$2") && shift ;;
    -h:* | --help:*) usage && exit 0 ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done

install_packages "${BUILD_PACKAGES[@]}" "${TEST_PACKAGES[@]}"
install_packages "${BROWSER_PACKAGES[@]}" || echo "The chat page's suite will be skipped." >&2
install_packages "${MPI_PACKAGES[@]}" || echo "The MPI plug-in and its suite will be left out." >&2
if $native; then
    layer_options=(-DINFER_HOST_LAYERS_ONLY=ON -DINFER_TEST_EMULATION=OFF)
else
    install_packages "${EMULATION_PACKAGES[@]}" || echo "The tests that need them will be skipped." >&2
    layer_options=(-DINFER_HOST_LAYERS_ONLY=OFF -DINFER_TEST_EMULATION=ON)
fi
openai_python=$root/.venv-openai/bin/python
if ! install_venv "$root/.venv-openai" "${OPENAI_PYTHON_PACKAGES[@]}"; then
    echo "The suite that needs the openai package will be skipped." >&2
    openai_python=
fi
if $full; then
    install_venv "$root/.venv-oracles" "${ORACLE_PYTHON_PACKAGES[@]}"
    python=$root/.venv-oracles/bin/python
else
    python=$(python3 -c 'import sys; print(sys.executable)')
    ctest_options+=(--label-exclude slow --timeout 600)
fi

cmake -S "$root" -B "$build" --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF -DINFER_BUILD_TESTS=ON \
    -DPython3_EXECUTABLE="$python" -DINFER_OPENAI_PYTHON="$openai_python" \
    "${layer_options[@]}" "${cmake_options[@]}"
cmake --build "$build" --parallel "$(nproc)"
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error "${ctest_options[@]}"
