# shellcheck shell=bash
# Functions for the scripts that qa/harness/vm.py runs in the guest.
unset BASH_ENV
export CONFIG=/etc/pcp/hwperf/hwperf.toml LOCKFILE=/var/lib/pcp/pmdas/hwperf/perflock
export AGENT_LOG=/var/log/pcp/pmcd/hwperf.log PCP_DERIVED_CONFIG=
set -E
trap 'echo "line $LINENO failed: $BASH_COMMAND" >&2' ERR

# report KEY VALUE...: the test reads it as result[KEY].
report() { echo "@$*"; }

# wait_for COMMAND...: until it succeeds, for two minutes at most.
wait_for() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > deadline)); then
            echo "gave up waiting for: $*" >&2
            return 1
        fi
        sleep 0.1
    done
}

# start_agent [AGENT_OPTION...] <CONFIG: pmcd with the agent. No input means an empty config.
start_agent() {
    mkdir -p "${CONFIG%/*}" "${LOCKFILE%/*}" "${AGENT_LOG%/*}" /run/pcp
    cat >"$CONFIG"
    {
        printf '#define HWPERF 417\nroot {\n pmcd\n hwperf\n}\n'
        pmdahwperf --print pmns
        sed '/^root *{/,/^}/d' /var/lib/pcp/pmns/root_pmcd
    } | pmcpp -P >/var/lib/pcp/pmns/root
    cat >/etc/pcp/pmcd/pmcd.conf <<END
pmcd 2 dso pmcd_init /var/lib/pcp/pmdas/pmcd/pmda_pmcd.so
hwperf 417 pipe binary /usr/local/bin/pmdahwperf -d 417 -l $AGENT_LOG $*
END
    # Emulation on a busy host needs more than pmcd's usual three and five seconds.
    PMCD_ROOT_AGENT=0 pmcd -f -A -U root -q 60 -t 60 -l /var/log/pcp/pmcd/pmcd.log </dev/null >&2 &
    pmcd_pid=$!
    disown
    export PMCD_REQUEST_TIMEOUT=60 PMCD_CONNECT_TIMEOUT=60
    wait_for has_values hwperf.version
}

stop_agent() {
    kill "$pmcd_pid"
    wait_for test ! -e "/proc/$pmcd_pid"
}

agent_pid() { pgrep -P "$pmcd_pid" pmdahwperf; }

# values METRIC...: one fetch, as lines of "METRIC INSTANCE VALUE"; INSTANCE is - if there is none.
values() {
    pminfo -f "$@" | awk '
        /^[a-z]/ { metric = $1 }
        /^    (inst|value) / {
            instance = "-"
            if (match($0, /^    inst \[[0-9]+ or "([^"]*)"\]/, found)) instance = found[1]
            value = substr($0, index($0, " value ") + 7)
            gsub(/^"|"$/, "", value)
            print metric, instance, value
        }'
}

# value METRIC [INSTANCE]: nothing if there is no value.
value() {
    values "$1" | awk -v head="$1 ${2:--} " 'index($0, head) == 1 { print substr($0, length(head) + 1) }'
}

has_values() { [ -n "$(values "$1")" ]; }
no_values() { ! has_values "$1"; }

# value_is METRIC INSTANCE VALUE: for wait_for.
value_is() { [ "$(value "$1" "$2")" = "$3" ]; }

# as_user COMMAND...: with no privilege.
as_user() { setpriv --reuid=user --regid=user --clear-groups "$@"; }
