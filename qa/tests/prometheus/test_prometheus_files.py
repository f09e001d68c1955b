"""What `hwperf prometheus` writes, judged by promtool."""

import json
import re

import pytest

from harness import AGENT, REPO, TOOL, run

ALERTS = REPO / "config/prometheus/hwperf-alerts.yml"
GPU, NODE = {"instname": "gpu0"}, {}
# Each alert: its series' labels, the series that do not fire it, and those that do.
CASES = {
    "BadConfig": (NODE, {"config_failed": "0x10"}, {"config_failed": "0 1x9"}),
    "SourceFailed": (GPU, {"source_failed": "0x10"}, {"source_failed": "1x10"}),
    "LockHeld": (
        {"instname": "ada"},
        {"lock_user_duration": "60x10", "lock_duration": "43199x10"},
        {"lock_user_duration": "60x10", "lock_duration": "43201x10"},
    ),
    "GpuLost": (GPU, {"gpu_available": "1x10"}, {"gpu_available": "1 0x9"}),
    "GpuReset": (GPU, {"gpu_recovery_action": "0x10"}, {"gpu_recovery_action": "0 1x9"}),
    "GpuRemap": (GPU, {"gpu_remap_failed": "0x10"}, {"gpu_remap_failed": "0 1x9"}),
    "GpuHealth": (GPU, {"gpu_health_overall": "1x10"}, {"gpu_health_overall": "0 2x9"}),
    "GpuEcc": (
        GPU,
        {"gpu_ecc_dbe_volatile_total": "4x10"},
        {"gpu_ecc_dbe_volatile_total": "4x8 5 5"},
    ),
    "GpuXid": (GPU, {"gpu_xid_total": "2x8 0 0"}, {"gpu_xid_total": "0x8 1 1"}),
    "GpuThermal": (
        GPU,
        {"gpu_throttle_active_sw_thermal": "0x10", "gpu_throttle_active_hw_thermal": "0x10"},
        {"gpu_throttle_active_sw_thermal": "0x10", "gpu_throttle_active_hw_thermal": "1x10"},
    ),
    "GpuThermalTime": (
        GPU,
        {"gpu_throttle_time_thermal": "0+2400000000x10"},
        {"gpu_throttle_time_thermal": "0+3600000000x10"},
    ),
    "JetsonOvercurrent": (
        NODE,
        {"jetson_power_overcurrent": "3x10"},
        {"jetson_power_overcurrent": "3x8 4 4"},
    ),
    "JetsonThermal": (GPU, {"jetson_temperature": "90x10"}, {"jetson_temperature": "91x10"}),
}


def generate(directory, *options, check=True):
    return run(TOOL, "prometheus", "-o", directory, *options, check=check)


def recorded(directory):
    return re.findall(r"record: (?!hwperf:dcgm)(\S+)", (directory / "hwperf-dcgm.yml").read_text())


def unit_test(directory, rules, tests):
    file = directory / "test.json"
    file.write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
    run("promtool", "test", "rules", file)


def series(name, labels, values):
    pairs = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return {"series": f"hwperf_{name}{{{pairs}}}", "values": values}


def case(inputs, query, samples):
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    asked = {"expr": query, "eval_time": "10m", "exp_samples": expected}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [asked]}


@pytest.mark.parametrize("alert", CASES)
@pytest.mark.prometheus
def test_an_alert_fires_on_its_fault_alone(prometheus_on_path, tmp_path, alert):
    labels, healthy, faulty = CASES[alert]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        case([series(name, labels, values) for name, values in inputs.items()], query, firing)
        for inputs, firing in ((healthy, {}), (faulty, {f'{{alertname="Hwperf{alert}"}}': 1}))
    ]
    unit_test(tmp_path, ALERTS, tests)


def test_each_pmie_rule_has_an_alert():
    text = ALERTS.read_text()
    pmie = {file.name for file in (REPO / "config/pmieconf").iterdir()}
    assert set(re.findall(r"pmie: (\w+)", text)) == pmie
    assert set(re.findall(r"alert: Hwperf(\w+)", text)) == CASES.keys()


@pytest.mark.prometheus
def test_rules_convert_units_and_keep_the_sites_labels(prometheus_on_path, tmp_path):
    csv = tmp_path / "counters.csv"
    names = "DEV_POWER_USAGE", "DEV_COUNT", "DEV_NVSWITCH_TEMPERATURE_CURRENT"
    csv.write_text("".join(f"DCGM_FI_{name}, gauge,\n" for name in names))
    generate(tmp_path, "--csv", csv)
    gpu = {"gpu": 0, "instname": "gpu0", "rack": "r1"}
    inputs = [
        series("gpu_available", gpu, "1x10"),
        series("gpu_power", gpu | {"units": "mW"}, "250500x10"),
        series("gpu_system_gpus", {"rack": "r1"}, "8x10"),
        series("nvswitch_temperature", {"nvswitch": 8, "instname": "nvswitch8"}, "41x10"),
    ]
    own = '{gpu="0",device="nvidia0",rack="r1"}'
    expected = zip(names, (own, own, '{nvswitch="nvswitch8"}'), (250.5, 8, 41), strict=True)
    tests = [case(inputs, f"DCGM_FI_{n}", {f"DCGM_FI_{n}{ls}": v}) for n, ls, v in expected]
    unit_test(tmp_path, tmp_path / "hwperf-dcgm.yml", tests)


@pytest.mark.prometheus
def test_a_profiling_series_is_the_mean_since_the_last_scrape(prometheus_on_path, tmp_path):
    csv = tmp_path / "counters.csv"
    csv.write_text("DCGM_FI_PROF_SM_ACTIVE, gauge,\nDCGM_FI_PROF_PCIE_TX_BYTES, gauge,\n")
    generate(tmp_path, "--csv", csv, "-t", "1m")
    inputs = []
    # The second GPU was locked before the last scrape. The gauges show only their last seconds.
    for gpu, end in enumerate(["x10", "x9 stale"]):
        counters = {"time_sm_active": 30 * 10**9, "bytes_pcie_tx": 6000, "covered": 60 * 10**9}
        own = {"gpu": gpu}
        inputs += [series(f"gpu_prof_{n}", own, f"0+{step}{end}") for n, step in counters.items()]
        inputs += [series("gpu_available", own, "1x10"), series("gpu_prof_sm_active", own, "8x10")]
    tests = [
        case(inputs, f"round(DCGM_FI_PROF_{name}, 0.25)", {'{gpu="0",device="nvidia0"}': mean})
        for name, mean in (("SM_ACTIVE", 0.5), ("PCIE_TX_BYTES", 100))
    ]
    unit_test(tmp_path, tmp_path / "hwperf-dcgm.yml", tests)


@pytest.mark.parametrize("places", [("n1", "n2:9", "[::1]"), ("--proxy", "logger", "n1")])
@pytest.mark.prometheus
def test_promtool_accepts_the_files_for_every_field(prometheus_on_path, tmp_path, places):
    config = tmp_path / "hwperf.toml"
    config.write_text('[gpu]\nfields = ["all"]\n')
    generate(tmp_path, "-c", config, *places)
    run("promtool", "check", "config", tmp_path / "hwperf.yml")
    assert {"DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_BOARD_POWER_WATTS"} < {*recorded(tmp_path)}
    [names] = re.findall(r'names: \["(.*)"\]', (tmp_path / "hwperf.yml").read_text())
    assert "hwperf.gpu," in names and "hwperf.gpu." not in names
    targets = '["n1"]' if "--proxy" in places else '["n1:44322","n2:9","[::1]:44322"]'
    assert f"targets: {targets}\n" in (tmp_path / "hwperf.yml").read_text()


def test_a_row_that_gives_no_rule_is_named(tmp_path):
    csv, config = tmp_path / "counters.csv", tmp_path / "hwperf.toml"
    rows = "dcgm_gpu_temp", "DCGM_FI_DEV_GPU_TMP", "DCGM_FI_DEV_NAME", "DCGM_EXP_P2P_STATUS"
    csv.write_text("".join(f"{row}, gauge\r\n" for row in rows), encoding="utf-16")
    config.write_text(f'[gpu]\nfields_csv = "{csv}"\n')
    said = generate(tmp_path, "-c", config, "--prefix", "new:").stderr
    assert re.findall(r"counters.csv:(\d): no rule", said) == ["2", "3", "4"]
    assert recorded(tmp_path) == ["new:dcgm_gpu_temp"]


def test_edited_alerts_are_kept(tmp_path):
    (tmp_path / "hwperf.toml").touch()
    (tmp_path / ALERTS.name).write_text("mine")
    generate(tmp_path, "-c", tmp_path / "hwperf.toml")
    assert (tmp_path / ALERTS.name).read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--csv", "/nonexistent.csv"], "/nonexistent.csv: No such file"),
        (["--csv", REPO / "LICENSE"], "selects no field"),
        (["node[1-4"], "expected hosts such as"),
        (["n1,n2:x"], "expected HOST or HOST:PORT"),
        (["--names", 'a"b'], "expected a PCP name"),
        (["-t", "500ms"], "whole seconds"),
        (["--prefix", "a-b"], "a name has letters"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, cause):
    done = generate(tmp_path / "out", *options, check=False)
    assert done.returncode and cause in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("what", ["help", "reference"])
def test_the_exporters_names_are_in_the_help_and_the_reference(what):
    assert "DCGM_FI_DEV_POWER_USAGE" in run(AGENT, "--print", what).stdout
