# shellcheck shell=bash disable=SC2034
# What the project depends on, and how to install it. Sourced by examples/quickstart.sh, tests/run.sh and
# .ci/run.

# A Debian package, then optionally a command or a pkg-config module whose presence does as well.
BUILD_PACKAGES=(
    "gcc command cc"
    "libc6-dev"
    "make command make"
    "cmake command cmake"
    "pkg-config command pkg-config"
    "ca-certificates"
    "libcurl4-openssl-dev module libcurl"
    "libedit-dev module libedit"
    "libjansson-dev module jansson"
    "liblapacke-dev module lapacke"
    "libmicrohttpd-dev module libmicrohttpd"
    "libopenblas-dev module openblas"
    "libpcre2-dev module libpcre2-8"
    "libutf8proc-dev module libutf8proc"
    "libxxhash-dev module libxxhash"
    "nettle-dev module nettle"
)
TEST_PACKAGES=(
    "git command git"
    "g++ command c++"
    "libcmocka-dev module cmocka"
    "libopenblas0-openmp"
    "openssl command openssl"
    "python3 command python3"
)
# For the kernel layers that the machine lacks.
EMULATION_PACKAGES=("qemu-user command qemu-aarch64")
if [[ $HOSTTYPE == x86_64 ]]; then
    EMULATION_PACKAGES+=(
        "libsimde-dev"
        "gcc-aarch64-linux-gnu command aarch64-linux-gnu-gcc"
        "libc6-dev-arm64-cross"
    )
fi
# For the MPI plug-in, and its tests across network namespaces.
MPI_PACKAGES=("libopenmpi-dev command mpicc" "openmpi-bin command mpirun" "iproute2 command ip")
# For the server's chat page.
BROWSER_PACKAGES=("chromium-headless-shell command chromium-headless-shell")
# Only CI installs these. Without them, the tests of the ABI, the .deb, the man pages and the completions are skipped.
PACKAGING_PACKAGES=(
    "abigail-tools command abidiff"
    "dpkg-dev command dpkg-shlibdeps"
    "file command file"
    "fish command fish"
    "groff-base command groff"
    "zsh command zsh"
)
VENV_PACKAGES=("python3-venv")

# Formatters and linters change their minds between versions, so these are pinned.
LLVM_VERSION=14
LINT_PACKAGES=(
    "clang-$LLVM_VERSION command clang-$LLVM_VERSION"
    "clang-format-$LLVM_VERSION command clang-format-$LLVM_VERSION"
    "clang-tidy-$LLVM_VERSION command clang-tidy-$LLVM_VERSION"
    "libclang-rt-$LLVM_VERSION-dev" # its sanitizers
    "libomp-$LLVM_VERSION-dev"      # clang-tidy cannot read gcc's omp.h
    "shellcheck command shellcheck"
)
LINT_PYTHON_PACKAGES=(ruff==0.17.8 mypy==2.5.0)

# NVIDIA's own wheels of the CUDA compiler, for a CI machine that has none.
NVCC_PYTHON_PACKAGES=(
    nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
)

# The official client, which drives the server in a default suite.
OPENAI_PYTHON_PACKAGES=(openai==3.77.0)

# The oracles of the slow suites, and of the scripts that write stored answers.
ORACLE_PYTHON_PACKAGES=(
    torch==2.16.0 transformers==5.27.1 numpy==2.4.6 gguf==0.19.0 peft==0.22.0
    huggingface_hub==2.8.0 jinja2==3.1.6 sentencepiece==0.2.3 tokenizers==0.23.3 tiktoken==0.14.0
    jsonschema==4.26.0 fqdn==1.6.0 isoduration==20.11.0 rfc3339-validator==0.1.4 rfc3986-validator==0.1.1
)

has_command() {
    command -v "$1" >/dev/null
}

is_present() {
    local package=$1 kind=${2-} name=${3-}
    case $kind in
    command) has_command "$name" ;;
    module) pkg-config --exists "$name" 2>/dev/null ;;
    *)
        has_command dpkg-query || return 0 # elsewhere there is no telling
        [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *" installed"* ]]
        ;;
    esac
}

# install_packages ENTRY...: installs those that are missing, or lists them and fails.
install_packages() {
    local entry package kind name missing=()
    for entry in "$@"; do
        read -r package kind name <<<"$entry"
        is_present "$package" "$kind" "$name" || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0

    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    [[ $(id -u) == 0 ]] || apt=(sudo "${apt[@]}")
    if has_command apt-get && has_command "${apt[0]}"; then
        echo "Installing ${missing[*]}" >&2
        "${apt[@]}" update >&2 || true # one dead source need not keep the others from working
        "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 && return 0
    fi
    echo "These Debian packages, or your system's equivalents, are missing and could not be installed." >&2
    echo "As root: apt-get install ${missing[*]}" >&2
    return 1
}

# install_venv FOLDER REQUIREMENT...: makes a Python environment, unless it holds just these already.
install_venv() {
    local folder=$1
    shift
    if [[ -x $folder/bin/python && -f $folder/requirements && $(<"$folder/requirements") == "$*" ]]; then
        return 0
    fi
    install_packages "${VENV_PACKAGES[@]}" || return
    echo "Installing $* into $folder" >&2
    python3 -m venv "$folder" || return
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2 || return
    echo "$*" >"$folder/requirements"
}

# install_nvcc FOLDER: puts nvcc on the PATH, from wheels in FOLDER unless it is there already.
install_nvcc() {
    has_command nvcc && return 0
    install_venv "$1" "${NVCC_PYTHON_PACKAGES[@]}" || return
    local toolkit
    toolkit=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13
    ln -sfn lib "$toolkit/lib64" # where nvcc looks
    export PATH=$toolkit/bin:$PATH
}
