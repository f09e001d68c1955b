"""`hwperf check` and `hwperf list` on machine trees, against what perf and libpfm encode."""

import ctypes.util
import json
import re

import pytest

from harness import TOOL, run
from harness.machine import Machine, tree_file

SPR, ZEN, ADL, BDW = "intel-spr-2s", "amd-zen4-2s", "intel-adl-hybrid", "intel-bdw-2s-real"
ALL = list(range(16))
needs_libpfm = pytest.mark.skipif(not ctypes.util.find_library("pfm"), reason="needs libpfm4")


def config(*events, perf=""):
    entries = "".join(f'e{number} = "{event}"\n' for number, event in enumerate(events))
    return f"[perf]\npresets = []\n{perf}\n[perf.events]\n{entries}"


def by_name(report):
    return {event["name"]: event for event in report["events"]}


def opens(machine, event, **env):
    report = machine.check(config(event), **env)
    assert not report["skipped"]
    return report["events"][0]["opens"]


def why_skipped(machine, event):
    report = machine.check(config(event))
    assert not report["events"]
    return report["skipped"][0]["reason"]


def groups_on(report, cpu, pmu="cpu"):
    return [g["events"] for g in report["groups"] if (g["cpu"], g["pmu"]) == (cpu, pmu)]


# Type, config, config1 and first CPU, as `perf stat -vv` 6.1 and 6.12 print them for these trees.
# Where perf was given a name from its own tables, the event here has that name's terms.
PERF_VECTORS = {
    SPR: {
        "cpu/event=0xc7,umask=0x04/": [(4, 0x4C7, 0, 0)],
        "cpu/event=0xc7,umask=0x18/": [(4, 0x18C7, 0, 0)],
        "cpu/event=0xc7,umask=0x60/": [(4, 0x60C7, 0, 0)],
        "cpu/event=0xc7,umask=0x80/": [(4, 0x80C7, 0, 0)],
        "cpu/event=0xb7,umask=1,offcore_rsp=0x730000477/": [(4, 0x1B7, 0x730000477, 0)],
        "cpu/event=0x2a,umask=1,offcore_rsp=0x3fbfc00001/": [(4, 0x12A, 0x3FBFC00001, 0)],
        "cpu/event=0xd1,umask=0x20/": [(4, 0x20D1, 0, 0)],
        "r1ff1": [(4, 0x1FF1, 0, 0)],
        "uncore_imc/event=4,umask=0x30/": [(20, 0x3004, 0, 0), (21, 0x3004, 0, 0)],
        "uncore_imc/cas_count_read/": [(20, 0xCF05, 0, 0), (21, 0xCF05, 0, 0)],
        "IMC/CAS-COUNT-WRITE/": [(20, 0xF005, 0, 0), (21, 0xF005, 0, 0)],
        "uncore_cha/event=0x35,umask=0xc817fe01/": [
            (14, 0xC817FE00000135, 0, 0),
            (15, 0xC817FE00000135, 0, 0),
        ],
        "uncore_cha_0/event=0x35,umask=0xc817fe01/": [(14, 0xC817FE00000135, 0, 0)],
        "uncore_upi/event=2,umask=0xf/": [(26, 0xF02, 0, 0)],
        "uncore_imc_free_running_0/dclk/": [(24, 0x10FF, 0, 0)],
        "power/energy-pkg/": [(11, 2, 0, 0)],
        "cstate_core/c6-residency/": [(12, 2, 0, 0)],
        "cpu/slots/": [(4, 0x400, 0, 0)],
        "cpu/topdown-retiring/": [(4, 0x8000, 0, 0)],
        "cpu/mem-loads/": [(4, 0x1CD, 3, 0)],
        "cpu/event=0xc2,umask=2,cmask=1,inv/": [(4, 0x18002C2, 0, 0)],
    },
    ZEN: {
        "cpu/event=3,umask=0x1f/": [(4, 0x1F03, 0, 0)],
        "cpu/ref-cycles/": [(4, 0x100000120, 0, 0)],
        "cpu/event=0x28f,umask=4/": [(4, 0x20000048F, 0, 0)],
        "amd_umc/event=0xa,rdwrmask=2/": [
            (14, 0x20A, 0, 0),
            (15, 0x20A, 0, 0),
            (16, 0x20A, 0, 4),
            (17, 0x20A, 0, 4),
        ],
        "amd_df/event=0x2df,umask=0x7fe/": [(12, 0x20700FEDF, 0, 0)],
        "amd_l3/event=4,umask=1/": [(13, 0x104, 0, 0)],
    },
    ADL: {
        "instructions": [(0, 0x400000001, 0, 0), (0, 0xA00000001, 0, 8)],
        "cpu_atom/instructions/": [(10, 0xC0, 0, 8)],
        "cpu_atom/topdown-retiring/": [(10, 0xC2, 0, 8)],
        "cpu_core/topdown-retiring/": [(4, 0x8000, 0, 0)],
        "uncore_imc_free_running/data_read/": [(20, 0x20FF, 0, 0), (21, 0x20FF, 0, 0)],
    },
}


@pytest.mark.parametrize("tree", PERF_VECTORS)
def test_encodings_agree_with_perf(tmp_path, tree):
    events = by_name(Machine(tmp_path, tree).check(config(*PERF_VECTORS[tree])))
    found = {
        event["event"]: [
            (o["type"], o["config"], o["config1"], o["cpus"][0]) for o in event["opens"]
        ]
        for event in events.values()
    }
    assert found == PERF_VECTORS[tree]


def test_encodings_agree_with_perf_on_a_real_broadwell(tmp_path):
    if not tree_file(BDW):
        pytest.skip("set HWPERF_TEST_DATA, for the sysfs dump of a real Broadwell")
    machine = Machine(tmp_path, BDW)
    qpi = opens(machine, "uncore_qpi/event=0x102,umask=8,mask0=5/")[0]
    assert (qpi["config"], qpi["config2"], qpi["cpus"]) == (0x200802, 5, [0, 10])
    assert {o["config"] for o in opens(machine, "uncore_imc/cas_count_read/")} == {0x304}
    assert opens(machine, "cycles")[0]["cpus"] == machine.online() != ALL


# Config and config1 from libpfm 4.13.
LIBPFM_VECTORS = {
    "skx": {
        "UNHALTED_CORE_CYCLES": (0x3C, 0),
        "UNHALTED_REFERENCE_CYCLES": (0x300, 0),
        "INSTRUCTIONS_RETIRED": (0xC0, 0),
        "INSTRUCTION_RETIRED": (0xC0, 0),
        "L1D:REPLACEMENT": (0x151, 0),
        "FP_ARITH:SCALAR_DOUBLE": (0x1C7, 0),
        "FP_ARITH_INST_RETIRED:512B_PACKED_DOUBLE": (0x40C7, 0),
        "FP_ARITH_INST_RETIRED.256B_PACKED_DOUBLE": (0x10C7, 0),
        "CYCLE_ACTIVITY:STALLS_L3_MISS": (0x60006A3, 0),
        "UOPS_RETIRED:ALL:c=1:i=1": (0x18001C2, 0),
        "OFFCORE_RESPONSE_0:DMND_DATA_RD:L3_MISS:SNP_ANY": (0x1B7, 0x3F84000001),
        "OFFCORE_RESPONSE_1:DMND_RFO:ANY_RESPONSE": (0x1BB, 0x10002),
        "INST_RETIRED:ANY_P:u": (0xC0, 0),
    },
    "icx": {
        "UNHALTED_REFERENCE_CYCLES": (0x300, 0),
        "TOPDOWN:SLOTS": (0x400, 0),
        "fp_arith_inst_retired.128b_packed_double": (0x4C7, 0),
        "OCR:DEMAND_DATA_RD_L3_MISS": (0x1B7, 0x3FBFC00001),
        "OCR:READS_TO_CORE_REMOTE_DRAM": (0x1B7, 0x730000477),
        "MEM_LOAD_RETIRED:L3_MISS": (0x20D1, 0),
        "L2_LINES_IN:ALL": (0x1FF1, 0),
    },
    "spr": {
        "TOPDOWN:SLOTS": (0x400, 0),
        "FP_ARITH_INST_RETIRED:512B_PACKED_SINGLE": (0x80C7, 0),
        "FP_ARITH_INST_RETIRED:4_FLOPS": (0x18C7, 0),
        "OCR:DEMAND_DATA_RD_L3_MISS": (0x12A, 0x3FBFC00001),
        "OCR:DEMAND_DATA_RD_ANY_RESPONSE": (0x12A, 0x10001),
        "L1D:REPLACEMENT": (0x151, 0),
        "EXE:AMX_BUSY": (0x2B7, 2),
    },
    **{
        f"amd64_{zen}": {
            "CYCLES_NOT_IN_HALT": (0x76, 0),
            "RETIRED_INSTRUCTIONS": (0xC0, 0),
            "RETIRED_SSE_AVX_FLOPS:ANY": (flops, 0),
            "RETIRED_SSE_AVX_FLOPS:MAC_FLOPS": (0x803, 0),
            "RETIRED_FUSED_INSTRUCTIONS": (0x1000000D0, 0),
        }
        for zen, flops in (("fam17h_zen2", 0xF03), ("fam19h_zen3", 0xF03), ("fam19h_zen4", 0x1F03))
    },
}


@needs_libpfm
@pytest.mark.parametrize("pmu", LIBPFM_VECTORS)
def test_encodings_agree_with_libpfm(tmp_path, pmu):
    machine = Machine(tmp_path, ZEN if pmu.startswith("amd") else SPR)
    report = machine.check(config(*LIBPFM_VECTORS[pmu], "NO_SUCH:EVENT"), LIBPFM_FORCE_PMU=pmu)
    found = {event["event"]: event["opens"] for event in report["events"]}
    assert {name: (o["config"], o["config1"]) for name, [o] in found.items()} == LIBPFM_VECTORS[pmu]
    for name, [one] in found.items():
        assert (one["type"], one["cpus"], one["exclude_kernel"]) == (4, ALL, name.endswith(":u"))
    assert "event not found" in report["skipped"][0]["reason"]


@needs_libpfm
def test_libpfm_uncore_names_take_their_type_from_the_tree(tmp_path):
    machine = Machine(tmp_path)
    [one] = opens(machine, "skx_unc_imc1::UNC_M_CAS_COUNT:WR", LIBPFM_ENCODE_INACTIVE="1")
    assert (one["pmu"], one["type"], one["config"]) == ("uncore_imc_1", 21, 0xC04)
    assert one["instances"] == ["socket0", "socket1"]


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("cpu/event=0x1ff/", "event=0x1ff is too wide for the 8 bits"),
        ("cpu/evnet=1/", "no term named evnet (did you mean event?)"),
        ("uncore_imc/cas_count_raed/", "did you mean cas_count_read?"),
        ("amd_umc/event=1/", "no PMU named amd_umc"),
        ("power/energy-pkg/u", "takes no modifier"),
        ("c6-residency", "several PMUs have it"),
        ("cpu/slots,instructions/", "a second event"),
    ],
)
def test_what_a_machine_cannot_count_is_skipped_with_the_reason(tmp_path, event, reason):
    assert reason in why_skipped(Machine(tmp_path), event)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[perf.events]\na = "cpu/event=1"', ":2: \"cpu/event=1\" lacks its closing '/'"),
        ('[perf.events]\n\n"l1-miss" = "cycles"', ':3: "l1-miss" cannot be part of a metric name'),
        ('[perf]\npresets = ["flop"]', ":2: unknown value `flop`; did you mean `flops`?"),
        ('[perf]\ncpus = "3-1"', ':2: the range "3-1" runs backwards'),
        ("[perf]\ncpus = true", ':2: expected "all", "housekeeping" or a list'),
        ("[perf.events]\n" + "".join(f'e{n}="cs"\n' for n in range(10001)), "limit of 10000"),
    ],
    ids=range(6),
)
def test_a_bad_value_fails_with_its_line(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    done = run(TOOL, "check", "-c", tmp_path / "bad.toml", check=False)
    assert done.returncode != 0 and cause in done.stderr


def test_terms_override_modifiers_apply_and_every_config_word_is_filled(tmp_path):
    machine = Machine(tmp_path)
    machine.set_pmu("cpu", {"format/far": "config3:4-7,60-63", "events/part": "event=9,umask=?"})
    assert opens(machine, "cpu/mem-loads,ldlat=28/")[0]["config1"] == 28
    assert opens(machine, "cpu/event=1,far=0xab,config2=7/")[0]["config3"] == 0xA << 60 | 0xB0
    assert opens(machine, "cpu/part,umask=2/")[0]["config"] == 0x209
    assert "needs a value for umask" in why_skipped(machine, "cpu/part/")
    [kernel] = opens(machine, "l1_dcache_load_misses:k")
    assert (kernel["type"], kernel["config"]) == (3, 0x10000)
    assert (kernel["exclude_user"], kernel["exclude_kernel"]) == (True, False)


def test_instances_are_named_for_what_they_cover(tmp_path):
    zen, intel = Machine(tmp_path / "zen", ZEN), Machine(tmp_path / "intel")
    assert opens(zen, "amd_l3/event=4/")[0]["instances"] == [f"l3cache{n}" for n in range(4)]
    sockets = [one["instances"] for one in opens(zen, "amd_umc/event=1/")]
    assert sockets == [["socket0"], ["socket0"], ["socket1"], ["socket1"]]
    cores = opens(intel, "cstate_core/c6-residency/")[0]["instances"]
    assert cores == [f"socket{s}_core{c}" for s in (0, 1) for c in range(4)]


def test_raw_codes_must_name_a_kind_of_core_on_a_hybrid(tmp_path):
    machine = Machine(tmp_path, ADL)
    assert "name the PMU, cpu_core or cpu_atom" in why_skipped(machine, "cpu/event=0xc7/")
    assert [one["pmu"] for one in opens(machine, "cpu/slots/")] == ["cpu_core"]


def test_topdown_metrics_get_a_slots_leader_but_not_on_e_cores(tmp_path):
    report = Machine(tmp_path, ADL).check(config("topdown-retiring", "cycles"))
    led = {(g["pmu"], tuple(g["events"])) for g in report["groups"] if g["added_slots_leader"]}
    assert led == {("cpu_core", ("e0",))}
    report = Machine(tmp_path / "2").check(config("topdown-retiring", "slots"))
    assert groups_on(report, 0) == [["e1", "e0"]]


def test_the_cpus_setting_leaves_isolated_cores_alone(tmp_path):
    machine = Machine(tmp_path)
    machine.write(machine.cpus / "isolated", "2-7")
    machine.write(machine.cpus / "nohz_full", "10-15")
    for setting, expected in (('"housekeeping"', [0, 1, 8, 9]), ('"1-2,99"', [1, 2]), ("[5]", [5])):
        events = by_name(machine.check(f"[perf]\ncpus = {setting}"))
        assert events["ipc.cycles"]["opens"][0]["cpus"] == expected
        assert events["memory.read"]["opens"][0]["cpus"] == [0, 4]


FLOPS_256 = {0x03C7: 1, 0x04C7: 2, 0x18C7: 4, 0x20C7: 8}
FLOPS_512 = {0x03C7: 1, 0x04C7: 2, 0x18C7: 4, 0x60C7: 8, 0x80C7: 16}


@pytest.mark.parametrize(
    ("tree", "family", "model", "flops", "reads"),
    [
        (SPR, 6, 0x3F, {}, {0x304}),
        (SPR, 6, 0x4F, FLOPS_256, {0x304}),
        (SPR, 6, 0x55, FLOPS_512, {0x304}),
        (SPR, 6, 0x6A, FLOPS_512, {0xF04}),
        (SPR, 6, 0x8F, FLOPS_512, {0xCF05}),
        (SPR, 6, 0xCF, FLOPS_512, {0xCF05}),
        (SPR, 6, 0xAD, FLOPS_512, {0xCF05, 0xCF06}),
        (SPR, 6, 0xAF, {0x3C8: 1}, {0xCF05, 0xCF06}),
        (ADL, 6, 0xAA, FLOPS_256 | {0x3C8: 1}, {0x20FF}),
        (ZEN, 0x17, 0x31, {0xF03: 1}, set()),
        (ZEN, 0x19, 0x01, {0xF03: 1}, set()),
        (ZEN, 0x19, 0xA0, {0x1F03: 1}, {0x10A}),
        (ZEN, 0x1A, 0x11, {0xF03: 1}, {0x10A}),
    ],
)
def test_each_model_has_its_vendors_codes(tmp_path, tree, family, model, flops, reads):
    machine = Machine(tmp_path, tree)
    machine.set_model(family, model)
    machine.turn_smt_off()
    machine.remove("uncore_imc_[01]/events")
    events = machine.check()["events"]

    def weights(metric):
        feeding = [event for event in events if metric in event["feeds"]]
        return {event["opens"][0]["config"]: event["feeds"][metric] for event in feeding}

    assert weights("hwperf.cpu.flops") == flops
    assert weights("hwperf.uncore.memory.read") == dict.fromkeys(reads, 64)
    assert len(by_name({"events": events})) == len(events)


def test_an_unknown_model_gets_what_the_kernel_names(tmp_path):
    machine = Machine(tmp_path)
    machine.set_model(19, 1)
    report = machine.check()
    presets = {name.split(".")[0] for name in by_name(report)}
    assert presets == {"ipc", "topdown", "memory", "energy"}
    assert "family 0x13 model 0x1" in report["skipped"][0]["reason"]


def test_arm_cores_get_ipc_on_each_of_their_pmus(tmp_path):
    machine = Machine(tmp_path)
    machine.remove("[cmpu]*")
    machine.write("proc/cpuinfo", "processor\t: 0\nCPU implementer\t: 0x41")
    machine.set_pmu("armv8_cortex_a78", {"type": 8, "cpus": "0-7"})
    machine.set_pmu("armv8_cortex_a55", {"type": 9, "cpus": "8-15"})
    events = by_name(machine.check())
    assert set(events) == {"ipc.cycles", "ipc.instructions"}
    found = [(o["type"], o["config"], o["cpus"]) for o in events["ipc.instructions"]["opens"]]
    assert found == [(0, 1, ALL[:8]), (0, 1, ALL[8:])]


def test_groups_fit_beside_the_watchdog_and_keep_presets_whole(tmp_path):
    machine = Machine(tmp_path, ZEN)
    text = '[perf]\npresets = ["ipc", "flops"]\n[perf.events]\na = "branches"\nb = "branches"'
    whole = ["ipc.cycles", "ipc.instructions", "ipc.ref_cycles", "flops.all"]
    assert groups_on(machine.check(text), 0) == [[*whole, "a"], ["b"]]
    branch = machine.check('[perf]\npresets = ["ipc", "flops", "branch"]')
    assert groups_on(branch, 0) == [whole, ["branch.instructions", "branch.misses"]]
    machine.write("proc/sys/kernel/nmi_watchdog", 0)
    assert groups_on(machine.check(text), 0) == [[*whole, "a", "b"]]


def test_each_entry_has_its_own_counter_and_a_preset_shares_one(tmp_path):
    text = '[perf]\npresets = ["ipc"]\n[perf.events]\na = "cpu/instructions/"\nb = "instructions"'
    counted = groups_on(Machine(tmp_path).check(text), 0)
    assert counted == [["ipc.cycles", "ipc.instructions", "ipc.ref_cycles", "b"]]


def test_a_damaged_or_empty_tree_is_described_as_far_as_it_goes(tmp_path):
    machine = Machine(tmp_path)
    machine.set_pmu("uncore_imc_0", {"format/event": "config:9-1", "cpumask": "0,4,4000"})
    machine.set_pmu("power", {"type": "?"})
    (machine.cpus / "online").unlink()
    report = machine.check()
    assert by_name(report)["ipc.cycles"]["opens"][0]["cpus"] == ALL
    assert [skip["name"] for skip in report["skipped"]] == ["memory", "energy"]
    (tmp_path / "empty").mkdir()
    done = run(TOOL, "check", "-c", tmp_path / "hwperf.toml", "--sysroot", tmp_path / "empty")
    assert "no core PMU" in done.stdout
    assert f"warning: there is no {tmp_path}/empty/sys" in done.stderr


def test_a_list_of_one_kind_explains_only_its_own_absence(tmp_path):
    def notes(kind):
        return run(TOOL, "list", "--kind", kind, "--sysroot", tmp_path).stdout

    assert "no core PMU" in notes("hardware")
    assert "no core PMU" not in notes("gpu")


def listed(machine, *words):
    return json.loads(run(TOOL, "list", "--json", "--sysroot", machine.root, *words).stdout)[
        "events"
    ]


@pytest.mark.parametrize("tree", [SPR, ZEN, ADL])
def test_every_listed_event_can_be_configured(tmp_path, tree):
    machine = Machine(tmp_path, tree)
    events = [e["event"] for e in listed(machine) if e["kind"] not in ("format", "libpfm")]
    report = machine.check(config(*events))
    assert len(report["events"]) == len(events) > 60 and not report["skipped"]


def test_list_filters_and_folds_families(tmp_path):
    events = [e["event"] for e in listed(Machine(tmp_path), "IMC/CAS-count")]
    assert events == ["uncore_imc/cas_count_read/", "uncore_imc/cas_count_write/"]


@needs_libpfm
def test_list_has_libpfms_names(tmp_path, monkeypatch):
    monkeypatch.setenv("LIBPFM_FORCE_PMU", "skx")
    machine = Machine(tmp_path)
    [event] = listed(machine, "l1d:replacement")
    assert event["description"] and opens(machine, event["event"])[0]["config"] == 0x151


def test_list_shows_the_older_name_by_which_a_gpu_field_was_found():
    shown = run(TOOL, "list", "--kind", "gpu", "DCGM_FI_DEV_POWER_USAGE").stdout
    assert re.search(r"hwperf\.gpu\.power: .* \(also DCGM_FI_DEV_POWER_USAGE\)\n", shown)
