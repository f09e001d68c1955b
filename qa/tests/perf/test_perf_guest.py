"""The perf source on a real, contended PMU: the seven counters of the emulated Arm machine."""

import pytest

from harness import vm

# The cases share two boots of the emulator.
pytestmark = [pytest.mark.vm, pytest.mark.xdist_group("perf-guest")]

HELPERS = r"""
# use_events COUNT EVENT: a config with only that event, as c1, c2 and so on.
use_events() {
    printf '[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\n' >"$CONFIG.new"
    seq -f "c%g = '$2'" "$1" >>"$CONFIG.new"
    mv "$CONFIG.new" "$CONFIG"
    wait_for value_is hwperf.event.all.count - "$1"
    wait_for has_value "hwperf.event.c$1.value" cpu0
}
has_value() { [ -n "$(value "$1" "$2")" ]; }
reason() { values hwperf.event >/dev/null; value hwperf.source.reason perf; }
reason_has() { [[ $(reason) == *"$1"* ]]; }
reason_is_empty() { [ -z "$(reason)" ]; }
# One fetch of every event on cpu0, if every count has a value.
snapshot() {
    local found
    found=$(values hwperf.event | awk '$2 == "cpu0" { printf "%s=%s ", $1, $3 }')
    [ "$(grep -o value= <<<"$found" | wc -l)" = "$(grep -o enabled= <<<"$found" | wc -l)" ] &&
        echo "$found" >/tmp/snapshot
}
report_snapshot() { wait_for snapshot; report "$1" "$(cat /tmp/snapshot)"; }
repeat() { seq "$1" | sed "s/.*/$2/" | paste -sd,; }
"""

SCRIPT = r"""
# The agent runs as pcp throughout, at Debian's paranoid level 3 unless a user needs perf.
report paranoid "$(cat /proc/sys/kernel/perf_event_paranoid)"
start_agent -U pcp <<<''
wait_for has_value hwperf.cpu.cycles cpu1
report user "$(ps -o user= -p "$(agent_pid)")"
report default_reason "$(value hwperf.source.reason perf)"

sleep 2
report before_offline "$(value hwperf.cpu.cycles cpu1)"
echo 0 >/sys/devices/system/cpu/cpu1/online
report while_offline "$(values hwperf.cpu | awk '{ print $2 }' | sort -u | xargs)"
echo 1 >/sys/devices/system/cpu/cpu1/online
wait_for has_value hwperf.cpu.cycles cpu1
report back_online "$(value hwperf.cpu.cycles cpu1)"
echo 0 >/sys/devices/system/cpu/cpu1/online
echo 1 >/sys/devices/system/cpu/cpu1/online
report after_a_blink "$(value hwperf.cpu.cycles cpu1)"
wait_for has_value hwperf.cpu.cycles cpu1
report recovered "$(value hwperf.cpu.cycles cpu1)"
sleep 0.2
report recovered "$(value hwperf.cpu.cycles cpu1)"

use_events 4 cycles
echo 2 >/proc/sys/kernel/perf_event_paranoid
measure=(perf stat -x, -e "{$(repeat 4 cycles:u)}" awk 'BEGIN { while (i++ < 100000); }')
as_user "${measure[@]}" 2>&1 | sed -n '/cycles:u,/s/^/@unlocked /p'
as_user hwperf lock -- "${measure[@]}" 2>&1 | sed -n '/cycles:u,/s/^/@locked /p'
echo 3 >/proc/sys/kernel/perf_event_paranoid
wait_for has_value hwperf.event.c4.value cpu0

use_events 17 cycles
pmval -r -w 20 -i cpu0 -t 2msec -s 500 hwperf.event.c17.value |
    awk '/^ *[0-9]+ *$/ { print "@sample", $1 }'
report shared_reason "$(reason)"

use_events 6 cycles
rival() {
    perf stat -C 0 -o /dev/null -e "$(repeat "$1" cycles:D)" \
        sh -c 'until [ -e /tmp/done ]; do sleep 0.2; done' &
}
end_rival() { touch /tmp/done; wait $!; rm /tmp/done; }
rival 3
wait_for reason_has 'split the groups on CPU 0'
report_snapshot beside_rival
sleep 2
report_snapshot beside_rival
end_rival
wait_for reason_is_empty

rival 7
wait_for reason_has starved
report starved_reason "$(reason)"
report starved_state "$(value hwperf.source.state perf)"
report starved_instances "$(values hwperf.event.c1.value | awk '{ print $2 }' | xargs)"
end_rival
wait_for reason_is_empty
report_snapshot after_rival
"""


# Left to follow the host's clock, the emulator takes so long to switch counters that each turn
# loses several percent. Here one instruction is one nanosecond and one cycle, on any host.
METERED = r"""
start_agent <<<''
wait_for has_values hwperf.cpu.instructions
report state "$(value hwperf.source.state perf)"
sh -c 'while :; do :; done' &
for _ in 1 2; do
    report ipc "$(values hwperf.cpu.cycles hwperf.cpu.instructions | awk '{ print $3 }' | xargs)"
    sleep 0.05
done
for count in 1 17; do
    use_events "$count" instructions
    report_snapshot "of_$count"
    sleep 0.2
    report_snapshot "of_$count"
done
kill $!
"""


@pytest.fixture(scope="module")
def guest():
    return vm.run(HELPERS + SCRIPT)


@pytest.fixture(scope="module")
def metered():
    return vm.run(HELPERS + METERED, cpus=1, qemu_args=["-icount", "shift=0,sleep=off"])


def gains(guest, key):
    """By event: the count and the time running between two snapshots, over the time enabled."""
    first, last = (dict(pair.split("=") for pair in line.split()) for line in guest.all(key))
    gain = {name.removeprefix("hwperf.event."): int(last[name]) - int(first[name]) for name in last}
    names = {name.partition(".")[0] for name in gain}
    return {
        name: [gain[f"{name}.{part}"] / gain[f"{name}.enabled"] for part in ("value", "running")]
        for name in names
    }


def test_a_users_group_is_starved_without_the_lock_and_whole_with_it(guest):
    assert [line.split(",")[0] for line in guest.all("unlocked")] == ["<not counted>"] * 4
    locked = [line.split(",") for line in guest.all("locked")]
    assert [fields[4] for fields in locked] == ["100.00"] * 4
    assert all(int(fields[0]) > 0 for fields in locked)


def test_it_counts_as_pcp_at_paranoid_level_3(guest):
    assert (guest["paranoid"], guest["user"]) == ("3", "pcp")
    assert int(guest["before_offline"]) > 0
    assert "cannot open ipc.instructions: not supported" in guest["default_reason"]


def test_a_cpu_taken_offline_and_back_recovers(guest):
    assert guest["while_offline"] == "cpu0"
    assert guest["after_a_blink"] == "", "a dead counter's frozen value must not be served"
    counts = [guest["before_offline"], guest["back_online"], *guest.all("recovered")]
    assert list(map(int, counts)) == sorted(set(map(int, counts)))


def test_multiplexed_counters_never_decrease(guest):
    samples = list(map(int, guest.all("sample")))
    assert len(samples) > 50 and samples == sorted(samples) and samples[0] < samples[-1]
    assert "multiplexed" in guest["shared_reason"]


def test_multiplexed_counts_are_within_5_percent_of_an_unshared_one(metered):
    rate, coverage = gains(metered, "of_1")["c1"]
    assert coverage == 1
    shared = gains(metered, "of_17")
    assert len(shared) == 17
    for name, (scaled, coverage) in shared.items():
        assert coverage < 0.5 and scaled == pytest.approx(rate, rel=0.05), name


def test_a_group_that_does_not_fit_beside_a_rival_is_split_and_counts(guest):
    split = gains(guest, "beside_rival")
    assert len(split) == 6
    assert all(scaled > 0 and 0 < coverage < 1 for scaled, coverage in split.values())


def test_a_pinned_rival_that_takes_every_counter_is_reported(guest):
    assert "starved on CPU 0: another program's pinned" in guest["starved_reason"]
    assert (guest["starved_state"], guest["starved_instances"]) == ("degraded", "cpu1")
    assert guest["after_rival"].count(".value=") == 6


def test_an_empty_config_gives_ipc_on_arm(metered):
    first, last = (list(map(int, line.split())) for line in metered.all("ipc"))
    assert (last[1] - first[1]) / (last[0] - first[0]) == pytest.approx(1, rel=0.05)
    assert metered["state"] == "ok"
