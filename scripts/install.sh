# shellcheck shell=bash
# Sourced by the other scripts. It activates the current virtual environment, or else .venv.
# Each install_ function does nothing when what it installs is up to date.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

if [ -z "${VIRTUAL_ENV:-}" ]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "ggnb needs Python 3.11 or newer as python3." >&2
        exit 1
    }
    [ -x .venv/bin/pip ] || python3 -m venv .venv
    export VIRTUAL_ENV="$PWD/.venv"
fi
export PATH="$VIRTUAL_ENV/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1
# pip compiles no bytecode for an editable install, and the tests start Python hundreds of times.
unset PYTHONDONTWRITEBYTECODE

# stamp_says FILE TEXT
stamp_says() { [ "$(cat "$1" 2>/dev/null)" = "$2" ]; }

# install_requirements EXTRA: ggnb's dependencies and the extra's, without ggnb.
install_requirements() {
    local stamp="$VIRTUAL_ENV/.ggnb-requirements-$1" requirements flags=""
    requirements="$(python scripts/requirements.py "$1")"
    stamp_says "$stamp" "$requirements" && return
    # The options are for llama-cpp-python, the tests' oracle, which is compiled for this CPU.
    # Built by GCC 12, its AMX kernels crash in a quantised product of two or more tokens.
    grep -qs amx_tile /proc/cpuinfo && flags="-mno-amx-tile -mno-amx-int8 -mno-amx-bf16"
    CMAKE_ARGS="${CMAKE_ARGS:-} -DLLAVA_BUILD=OFF" CFLAGS="${CFLAGS:-} $flags" \
        CXXFLAGS="${CXXFLAGS:-} $flags" python -m pip install -r /dev/stdin <<<"$requirements"
    echo "$requirements" >"$stamp"
}

# What an editable install depends on. Of the Python sources it records only where they are.
build_inputs() {
    pwd -P
    find ggnb -name __pycache__ -prune -o -type f -print | sort
    find pyproject.toml CMakeLists.txt native js notebooks \
        \( -name node_modules -o -name __pycache__ -o -name .ipynb_checkpoints -o -path js/test \) \
        -prune -o -type f -exec cksum {} + | sort
}

# Changes when someone installs or removes ggnb by other means.
installed_files() { cat "$VIRTUAL_ENV"/lib/*/site-packages/ggnb-*.dist-info/RECORD 2>/dev/null || true; }

# install_ggnb EXTRA: this checkout, editable.
install_ggnb() {
    install_requirements "$1"
    install_requirements build
    local stamp="$VIRTUAL_ENV/.ggnb-installed" inputs
    inputs="$(build_inputs | cksum)"
    stamp_says "$stamp" "$inputs $(installed_files | cksum)" && return
    echo "Building ggnb in build/editable"
    # An isolated build has its tools at a new path each time, so CMake would start afresh.
    python -m pip install --quiet --no-build-isolation --no-deps --editable .
    echo "$inputs $(installed_files | cksum)" >"$stamp"
}

install_js_tools() {
    local stamp=js/node_modules/.ggnb-installed lock
    lock="$(cksum js/package-lock.json)"
    stamp_says "$stamp" "$lock" && return
    npm --prefix js ci --include=dev --no-audit --no-fund
    echo "$lock" >"$stamp"
}

# from_conda_forge FOLDER PROGRAM PACKAGE...: into the tests' cache, unless the program is there.
from_conda_forge() {
    local prefix="${GGNB_TEST_CACHE:-$HOME/.cache/ggnb-tests}/$1" program="$2" conda
    shift 2
    # Where these are shell functions, only the variables name the program.
    conda="$(command -v micromamba || command -v mamba || command -v conda ||
        echo "${MAMBA_EXE:-${CONDA_EXE:-}}")"
    [ -n "$conda" ] && [ ! -x "$prefix/bin/$program" ] || return 0
    echo "Fetching $* from conda-forge into $prefix"
    "$conda" create -qy -p "$prefix" --override-channels -c conda-forge "$@" ||
        echo "Could not fetch $*." >&2
}

# Two older releases of llama.cpp and one of whisper.cpp, to record. Tests say so if they are missing.
install_llama_cpp() {
    from_conda_forge b9222 llama-eval-callback "llama.cpp=9222=cpu*"
    from_conda_forge b6191 llama-eval-callback "llama.cpp=6191=cpu*"
    from_conda_forge whisper-1.8.3 whisper-cli whisper.cpp=1.8.3
}

install_firefox() { from_conda_forge firefox geckodriver firefox geckodriver; }
