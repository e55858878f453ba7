# For the scripts here: runs steps side by side, and shows each one's output whole. Also builds quickly.

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
declare -A running

# aside NAME COMMAND...: starts a step.
aside() {
    (
        TIMEFORMAT='took %0R s, and %0U + %0S s of CPU'
        time "${@:2}"
    ) >"$logs/$1" 2>&1 </dev/null &
    running[$!]=$1
}

# Waits for all steps, and fails if any has.
gather() {
    local step failed=
    for step in "${!running[@]}"; do
        wait "$step" || failed+=" ${running[$step]}"
        echo "== ${running[$step]}"
        cat "$logs/${running[$step]}"
    done
    running=()
    [ -z "$failed" ] || { echo "failed:$failed" >&2 && return 1; }
}

# unoptimised COMMAND...: runs a command whose release builds are quick, and apart from those that the user runs.
# Optimising would take a third of a test run. Rust's tests are optimised in any case, and so are the kernels.
unoptimised() {
    CARGO_TARGET_DIR=$PWD/target/unoptimised CARGO_PROFILE_RELEASE_OPT_LEVEL=0 "$@"
}
