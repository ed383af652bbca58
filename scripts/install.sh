# Sourced by the other scripts. `install_ggnb EXTRAS` puts this checkout into the active virtual
# environment, or else into .venv, and activates that.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_ggnb() {
    if [ -z "${VIRTUAL_ENV:-}" ]; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "ggnb needs Python 3.11 or newer as python3." >&2
            exit 1
        }
        [ -x .venv/bin/pip ] || python3 -m venv .venv
        export VIRTUAL_ENV="$PWD/.venv"
    fi
    export PATH="$VIRTUAL_ENV/bin:$PATH"

    local stamp="$VIRTUAL_ENV/.ggnb-installed" sources state
    sources=(pyproject.toml CMakeLists.txt ggnb native js notebooks)
    state="$1 $(find "${sources[@]}" \( -name node_modules -o -name __pycache__ \) -prune \
        -o -type f -exec cksum {} + | sort | cksum)"
    [ "$(cat "$stamp" 2>/dev/null)" = "$state" ] && return
    # The option is for llama-cpp-python, the tests' oracle, which is compiled for this CPU.
    CMAKE_ARGS="${CMAKE_ARGS:-} -DLLAVA_BUILD=OFF" python -m pip install ".[$1]"
    echo "$state" >"$stamp"
}
