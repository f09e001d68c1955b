"""Events as `perf stat -e` takes them, held against what perf itself would open."""

import ctypes.util
import itertools
import json
import os
import re
import shutil

import pytest

from harness import TOOL, run
from harness.downloads import Unavailable
from harness.machine import Machine, tree_file
from harness.perf_tool import INSTALLED, Attr, Perf, by_type, install_debians, install_script

SPR, ZEN, ADL, BDW = "intel-spr-2s", "amd-zen4-2s", "intel-adl-hybrid", "intel-bdw-2s-real"
SPR_CPUID = "GenuineIntel-6-8F-8"
NO_PERF = {"PATH": "/nonexistent"}
needs_perf = pytest.mark.skipif(
    not INSTALLED or os.uname().machine != "x86_64", reason="needs perf, with its x86 tables"
)
needs_libpfm = pytest.mark.skipif(not ctypes.util.find_library("pfm"), reason="needs libpfm4")


def config(*events):
    entries = "".join(f'e{number:05} = "{event}"\n' for number, event in enumerate(events))
    return f'[gpu]\nengine = "off"\n[perf]\npresets = []\ncpus = "0,8"\n[perf.events]\n{entries}'


def planned(machine, *events, **env):
    """The attrs of each event that is not skipped."""
    report = machine.check(config(*events), **env)
    return {e["event"]: [Attr.of(one) for one in e["opens"]] for e in report["events"]}


def why_skipped(machine, event, **env):
    [skipped] = machine.check(config(event), **env)["skipped"]
    return skipped["reason"]


def processor(root, tree, cpuid):
    if not tree_file(tree):
        pytest.skip("set HWPERF_TEST_DATA, for the sysfs dump of a real Broadwell")
    machine = Machine(root, tree)
    _, family, model, stepping = cpuid.split("-")
    machine.set_model(int(family), int(model, 16))
    cpuinfo = (root / "proc/cpuinfo").read_text()
    machine.write("proc/cpuinfo", re.sub(r"(?m)^stepping\t.*", f"stepping\t: {stepping}", cpuinfo))
    if model == "55":
        # Linux has this term for these cores and not for later ones.
        machine.set_pmu("cpu", {"format/any": "config:21"})
    # Past the real kernel's types, so that perf is told that there is no such PMU and goes on.
    for file in machine.pmus.glob("*/type"):
        if (kind := int(file.read_text())) > 5:
            machine.write(file, 100 + kind)
    return machine


PROCESSORS = {
    "broadwell": (BDW, "GenuineIntel-6-4F-1"),
    "skylake": (SPR, "GenuineIntel-6-55-4"),
    "cascade-lake": (SPR, "GenuineIntel-6-55-7"),
    "ice-lake": (SPR, "GenuineIntel-6-6A-6"),
    "sapphire-rapids": (SPR, SPR_CPUID),
    "alder-lake": (ADL, "GenuineIntel-6-97-2"),
    "zen2": (ZEN, "AuthenticAMD-23-31-0"),
    "zen3": (ZEN, "AuthenticAMD-25-1-1"),
    "zen4": (ZEN, "AuthenticAMD-25-11-1"),
}


def assert_all_names_are_perfs(machine, perf, env):
    names, uncore = perf.vendor_names(), perf.vendor_names("uncore_|amd_")
    ours = planned(machine, *names, **env)
    core = [name for name in names if name not in uncore]
    known = sum(name in ours for name in core)
    print(f"{known} of {len(core)} core names, {len(ours)} of {len(names)} in all")
    assert len(core) > 100 and known >= 0.98 * len(core), set(core) - set(ours)
    # Newer perfs list some generic names too, and group all that are named like top-down events.
    apart = [name for name in ours if re.search("topdown|slots", name)]
    rest = [name for name in ours if name not in apart and ours[name][0].type not in (0, 3)]
    # Few enough for the limit on an argument's length.
    batches = [rest[start : start + 1000] for start in range(0, len(rest), 1000)]
    for some in batches + [[name] for name in apart]:
        assert by_type(attr for name in some for attr in ours[name]) == by_type(perf.attrs(some))


@needs_perf
@pytest.mark.parametrize("name", PROCESSORS)
def test_every_vendor_name_is_encoded_as_by_perf(root, tmp_path, name):
    tree, cpuid = PROCESSORS[name]
    machine = processor(tmp_path, tree, cpuid)
    assert_all_names_are_perfs(machine, Perf(machine, cpuid), {})


@needs_perf
@pytest.mark.packages
@pytest.mark.parametrize("name", ["sapphire-rapids", "alder-lake", "zen4"])
def test_and_as_by_a_newer_perf(root, tmp_path, name):
    try:
        env = install_debians(tmp_path / "bin", "trixie")
    except Unavailable as cause:
        pytest.skip(str(cause))
    tree, cpuid = PROCESSORS[name]
    machine = processor(tmp_path, tree, cpuid)
    assert_all_names_are_perfs(machine, Perf(machine, cpuid, env), env)


@needs_perf
def test_every_spelling_of_a_cache_event_is_perfs(root, tmp_path):
    caches = [
        "L1-dcache",
        "l1-d",
        "l1d",
        "L1-data",
        "L1-icache",
        "l1-i",
        "l1i",
        "L1-instruction",
        "LLC",
        "L2",
        "dTLB",
        "d-tlb",
        "Data-TLB",
        "iTLB",
        "i-tlb",
        "Instruction-TLB",
        "bpu",
        "btb",
        "bpc",
        "node",
    ]
    loads = ["load", "loads", "read"]
    others = [
        "store",
        "stores",
        "write",
        "prefetch",
        "prefetches",
        "speculative-read",
        "speculative-load",
    ]
    results = ["refs", "Reference", "ops", "access", "misses", "miss"]
    parts = [(cache,) for cache in caches]
    parts += itertools.product(caches, [*loads, *results])
    parts += itertools.product([*caches, "branch"], loads, results)
    parts += itertools.product(["l1d", "LLC", "node"], others)
    parts += itertools.product(["L1-dcache", "dTLB"], others, results)
    parts += itertools.product(["L1-dcache"], results, [*loads, *others])
    names = ["-".join(words) for words in parts]
    machine = Machine(tmp_path)
    ours = planned(machine, *names)
    theirs = Perf(machine, SPR_CPUID).attrs(names)
    assert by_type(attr for name in names for attr in ours[name]) == by_type(theirs)
    assert ours["L1-icache-loads-misses"] == [Attr(3, 0x10001)]
    assert "did you mean L1-icache-load-misses?" in why_skipped(machine, "L1-icache-lod-misses")


@needs_perf
@pytest.mark.parametrize(
    "event",
    [
        *(
            f"instructions:{letters}"
            for letters in [
                "u",
                "k",
                "h",
                "uk",
                "I",
                "D",
                "e",
                "S",
                "W",
                "b",
                "p",
                "ppp",
                "P",
                "uDp",
                "kI",
            ]
        ),
        "l1d.replacement:kD",
        "L1D.Replacement",
        "cpu/event=0x3c/uD",
        "cpu/l1d.replacement/k",
        "cpu/l1d.replacement,cmask=2,inv/",
        "cpu/event=mem-loads/",
        "cpu/r1a8/",
        "cpu/event=0xc0,name='a,b',metric-id=c,period=9,percore=1/",
        "l1d.replacement/cmask=3/u",
        "mem-stores/cmask=2/",
        "instructions/period=1000/k",
        "4:0x1a8",
        "unc_m_cas_count.rd",
        "uncore_imc/unc_m_cas_count.wr/",
        "uncore_imc_1/unc_m_cas_count.wr/",
        "unc_cha_tor_inserts.ia_miss_drd",
        "{faults:k,cs}:u",
        "instructions:u,cpu/event=0xc4,umask=1/",
    ],
)
def test_other_forms_are_perfs(root, tmp_path, event):
    machine = Machine(tmp_path)
    ours = {attr for attrs in planned(machine, event).values() for attr in attrs}
    theirs = Perf(machine, SPR_CPUID).attrs([event])
    assert ours and ours == set(theirs)


@needs_perf
@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("cycles:Z", 'unknown modifier "Z"'),
        ("l1d.replacement:user", 'unknown modifier "user"'),
        ("l1d.replacement:R", "modifier R"),
        ("unc_m_cas_count.rd:u", "takes no modifier"),
        ("l1d.replacment", "did you mean l1d.replacement?"),
        ("cpu/unc_m_cas_count.rd/", "an event of uncore_imc"),
        ("duration_time", "perf works this out"),
        ("mem:0x1000/8:w", "breakpoint"),
    ],
)
def test_what_cannot_be_counted_says_why(tmp_path, event, reason):
    assert reason in why_skipped(Machine(tmp_path), event)


@needs_perf
def test_an_uncore_name_is_summed_over_its_family_by_socket(tmp_path):
    report = Machine(tmp_path).check(config("unc_m_cas_count.rd", "uncore_imc/cas_count_read/"))
    named, same = (event["opens"] for event in report["events"])
    assert named == same
    assert [(one["pmu"], one["instances"]) for one in named] == [
        (f"uncore_imc_{n}", ["socket0", "socket1"]) for n in (0, 1)
    ]


@needs_libpfm
@pytest.mark.parametrize("event", ["unc_m_cas_count.rd", "UNC_M_CAS_COUNT:RD"])
def test_so_is_one_of_libpfms(tmp_path, event):
    qemu = shutil.which("qemu-x86_64")
    if not qemu or os.uname().machine != "x86_64":
        pytest.skip("needs qemu-user, since libpfm goes by the processor")
    machine = processor(tmp_path, SPR, "GenuineIntel-6-4F-1")
    machine.write("c.toml", config(event))
    command = TOOL, "check", "--json", "--sysroot", tmp_path, "-c", tmp_path / "c.toml"
    done = run(qemu, "-cpu", "Broadwell,model=79", "-L", tmp_path, *command, env=NO_PERF)
    opens = json.loads(done.stdout)["events"][0]["opens"]
    assert [Attr.of(one)[:2] for one in opens] == [(120, 0x304), (121, 0x304)]


@needs_perf
@needs_libpfm
@pytest.mark.parametrize(("pmu", "name"), [("icx", "ice-lake"), ("spr", "sapphire-rapids")])
def test_libpfm_never_gives_a_name_another_events_code(tmp_path, pmu, name):
    tree, cpuid = PROCESSORS[name]
    machine = processor(tmp_path, tree, cpuid)
    names = [n for n in Perf(machine, cpuid).vendor_names() if not n.startswith("unc_")]
    right = planned(machine, *names, LIBPFM_FORCE_PMU=pmu)
    # libpfm names the fixed counter for this one, which counts the same.
    del right["inst_retired.any"]
    colons = {name.upper().replace(".", ":"): name for name in right if name.count(".") == 1}
    alone = planned(machine, *right, *colons, LIBPFM_FORCE_PMU=pmu, **NO_PERF)
    helped = planned(machine, *colons, LIBPFM_FORCE_PMU=pmu)
    assert len(alone) > 400 and "topdown.slots" in alone and len(helped) == len(colons)
    for text, [attr] in (alone | helped).items():
        assert attr.config & 0xFFFF == right[colons.get(text, text)][0].config & 0xFFFF, text
    env = {"LIBPFM_FORCE_PMU": pmu, **NO_PERF}
    assert "another event's" in why_skipped(machine, "topdown.backend_bound_slots", **env)


@needs_libpfm
def test_libpfms_names_and_masks_are_not_taken_for_perfs(tmp_path):
    events = "L2_LINES_IN:S", "L2_LINES_IN:I", "L1D:REPLACEMENT:kD", "L1D:S", "L1D"
    found = planned(Machine(tmp_path), *events, LIBPFM_FORCE_PMU="hsw")
    assert {text: attr.config for text, [attr] in found.items()} == {
        "L2_LINES_IN:S": 0x2F1,
        "L2_LINES_IN:I": 0x1F1,
        "L1D:REPLACEMENT:kD": 0x151,
        "L1D": 0x151,
    }
    assert "exclude_user" in found["L1D:REPLACEMENT:kD"][0].excluded


def with_tracepoints(root, mount="sys/kernel/tracing"):
    machine = Machine(root)
    machine.set_pmu("tracepoint", {"type": 2})
    ids = {"sched/sched_switch": 316, "sched/sched_process_exec": 311, "9p/9p_client_req": 7}
    for name, number in ids.items():
        machine.write(f"{mount}/events/{name}/id", number)
    machine.write(f"{mount}/events/sched/enable", 0)
    return machine


@pytest.mark.parametrize("mount", ["sys/kernel/tracing", "sys/kernel/debug/tracing"])
def test_tracepoints_come_from_tracefs(tmp_path, mount):
    machine = with_tracepoints(tmp_path, mount)
    expected = {
        "sched:sched_process_exec": [Attr(2, 311)],
        "sched:sched_switch:k": [Attr(2, 316, excluded=("exclude_user", "exclude_hv"))],
        "sched:sched_switch/period=1/": [Attr(2, 316)],
        "9p:9p_client_req": [Attr(2, 7)],
        "sched:*": [Attr(2, 311), Attr(2, 316)],
    }
    assert planned(machine, *expected) == expected
    assert "did you mean sched:sched_switch?" in why_skipped(machine, "sched:sched_swich")
    assert "no such tracepoint" in why_skipped(machine, "nfs:nfs_open")
    shutil.rmtree(tmp_path / mount)
    assert "tracefs is not mounted" in why_skipped(machine, "sched:no_such")


def listed(machine, *words, **env):
    command = TOOL, "list", "--json", "--sysroot", machine.root, *words
    return json.loads(run(*command, env=os.environ | env).stdout)


@needs_perf
def test_list_shows_and_searches_every_kind(tmp_path):
    machine = with_tracepoints(tmp_path)
    [vendors] = listed(machine, "--kind", "vendor", "UNC_M_CAS_COUNT.RD_REG")["events"]
    assert (vendors["event"], vendors["pmu"]) == ("unc_m_cas_count.rd_reg", "uncore_imc")
    assert "CAS" in vendors["description"] and "Unit:" not in vendors["description"]
    by_description = listed(machine, "replaced in L1 data cache")["events"]
    assert "l1d.replacement" in [event["event"] for event in by_description]
    found = [event["event"] for event in listed(machine, "sched:")["events"]]
    assert found == ["sched:sched_process_exec", "sched:sched_switch"]
    assert "is not installed" in listed(machine, **NO_PERF)["notes"][0]


@pytest.mark.parametrize("words", ["DCGM_FI_DEV_POWER_USAGE", "dcgm_power_usage"])
def test_list_finds_a_gpu_field_by_its_older_names(tmp_path, words):
    field = listed(Machine(tmp_path), words, **NO_PERF)["fields"][0]
    assert (field["id"], field["metric"]) == (155, "hwperf.gpu.power")
    assert field["field"] in run(TOOL, "list", "--sysroot", tmp_path, words).stdout


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo 'WARNING: perf not found for kernel' >&2; exit 2", "perf not found for kernel"),
        ("printf '  a.b\\n       [A]\\n        cpu/event=1/\\n'; kill -SEGV $$", "SIGSEGV"),
        ("exec head -c 20000000 /dev/zero", "over 16 MiB"),
        ("exec head -c 2000 /dev/urandom", "does not know this processor"),
        ("printf '  a.b\\n       [A]\\n        cpu/event=%s/\\n' 1 2", "several events"),
        ("printf '  a.b\\n       [A]\\n        cpu/event=1,novel=1/\\n'", "no term named novel"),
        ("printf '  a.b\\n       [A]\\n        cpu/offcore_rsp=1/\\n'", "only part of its code"),
    ],
    ids=range(7),
)
def test_a_name_is_skipped_when_perf_cannot_vouch_for_it(tmp_path, script, reason):
    env = install_script(tmp_path / "bin", script)
    assert reason in why_skipped(Machine(tmp_path), "a.b", **env)


def test_a_perf_that_others_can_replace_is_not_run(tmp_path):
    env = install_script(tmp_path / "bin", f"touch {tmp_path}/ran")
    (tmp_path / "bin").chmod(0o777)
    assert "can be written by everyone" in why_skipped(Machine(tmp_path), "a.b", **env)
    assert not (tmp_path / "ran").exists()
