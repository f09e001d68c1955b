"""Choosing fields: by name, by id and from dcgm-exporter's CSVs."""

import json

import pytest

from harness import REPO, TOOL, compile_c, outside_file, run, wait_for
from harness.gpu import DRIVER


def check(tmp_path, config):
    (tmp_path / "hwperf.toml").write_text(f'[gpu]\nengine = "embedded"\n{config}')
    command = [TOOL, "check", "--json", "--sysroot", tmp_path, "-c", tmp_path / "hwperf.toml"]
    return run(*command, check=False)


def test_only_what_is_chosen_is_served(node):
    node.start(extra='fields = ["DCGM_FI_DEV_GPU_TEMP", 155, "dcgm_fb_used"]')
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.value("gpu.power", "gpu0") == 250_500
    assert node.value("gpu.memory.used", "gpu0") == 1024
    assert node.values("gpu.utilization") == node.values("gpu.prof.sm_active") == {}
    assert node.world.holding()[1] == 0


def test_a_field_newer_than_the_table_is_served_raw(node):
    world = node.build()
    world.field(1, 1600, 2.5)
    world.field(1, 1601, "new")
    node.start(extra="fields = [1600, 1601, 1602, 155]", states=["degraded"])
    node.wait("gpu.field.1600", "gpu1", 2.5)
    assert node.values("gpu.field.text.1601") == {"gpu1": "new"}
    assert node.values("gpu.field.1601") == node.values("gpu.field.1602") == {}
    assert node.value("gpu.field.155", "gpu0") == 250.5
    assert "DCGM 4.6.0 lacks field 1602" in node.reason()


@pytest.mark.parametrize("major", [3, 4])
def test_every_field_at_once(node, major):
    world = node.build(gpus=8, major=major)
    world.links(*[True] * 18)
    world.field(7, 1141, 5)
    world.field(7, 897, 1)
    world.field(7, 1075, 9)
    for gpu in range(5):
        world.mig(gpu, {n: ("1g.10gb", n) for n in range(1, 8)})
    node.start(extra='fields = ["all"]')
    node.wait("nvlink.prof.rx", "gpu7.link17", 9)
    assert node.value("gpu.nvlink.rx", "gpu7") == 1_024_000
    assert node.value("gpu.info.serial", "gpu7") == "1650007"
    assert len(node.values("mig.compute.prof.sm_active")) == 35
    assert ("DCGM 3.3.9 lacks" in node.value("gpu.skipped")) == (major == 3)


def test_a_round_of_readings_is_one_call(node):
    node.build(gpus=8)
    world = node.start()
    node.settle()
    world.script({"trace": 1})
    before = node.value("gpu.engine.samples")
    node.settle(20)
    world.script({"trace": None})
    rounds = node.value("gpu.engine.samples") - before
    assert 20 - 1 <= world.calls().count("trace dcgmEntitiesGetLatestValues") <= rounds + 3


@pytest.mark.parametrize(
    ("name", "rows"),
    [("default-counters", 26), ("dcp-metrics-included", 26), ("1.x-compatibility-metrics", 20)],
)
def test_the_exporters_own_lists_load(node, name, rows):
    original = outside_file(f"dcgm/{name}.csv")
    if not original:
        pytest.skip("set HWPERF_TEST_DATA, for dcgm-exporter's own counter lists")
    csv = node.pmcd.dir / original.name
    csv.write_bytes(original.read_bytes())
    report = json.loads(check(node.pmcd.dir, f'fields_csv = "{csv}"').stdout)["gpu"]
    assert (len(report["fields"]), report["skipped"]) == (rows, [])
    node.start(extra=f'fields_csv = "{csv}"')
    node.wait("gpu.prof.tensor_active", "gpu0", 25)
    assert node.value("gpu.power", "gpu0") == 250_500


def test_a_saved_csv_gives_labels_skips_bad_rows_and_is_watched(node):
    csv = node.pmcd.dir / "counters.csv"
    rows = [
        '"DCGM_FI_DEV_GPU_TEMP";"gauge";"Heiß, in °C"',
        "DCGM_FI_DEV_POWER_USEAGE;gauge;x",
        "DCGM_FI_DRIVER_VERSION;label;x",
        "DCGM_FI_DEV_SERIAL;label;x",
        "DCGM_FI_DEV_UUID;label;x",
    ]
    csv.write_text("\r\n".join(rows), encoding="utf-16")
    node.start(extra=f'fields_csv = "{csv}"', states=["degraded"])
    node.wait("gpu.temperature", "gpu1", 45)
    assert f"{csv}:2: unknown field DCGM_FI_DEV_POWER_USEAGE; did you mean" in node.reason()
    labels = node.instances("gpu.temperature")["gpu1"]
    assert (labels["driver_version"], labels["serial"]) == (DRIVER, "1650001")

    csv.write_text("DCGM_FI_DEV_POWER_USAGE, gauge, x\n")
    node.wait("gpu.power", "gpu1", 250_500)
    node.pmcd.wait_for_state("gpu", "ok")
    assert node.values("gpu.temperature") == {}


def test_a_csv_that_anyone_can_write_is_not_read(node):
    csv = node.pmcd.dir / "counters.csv"
    csv.write_text("DCGM_FI_DEV_SERIAL, label, x\n")
    csv.chmod(0o666)
    node.start(extra=f'fields_csv = "{csv}"', states=["degraded"])
    assert "can be written by everyone" in node.reason()
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.values("gpu.info.serial") == {}
    done = check(node.pmcd.dir, f'fields_csv = "{csv}"')
    assert done.returncode == 1
    assert "can be written by everyone" in done.stdout + done.stderr


def start_with_a_csv_that_can_hang(node, states):
    """The CSV's file system does not answer while the file `hung` exists."""
    csv = node.pmcd.dir / "counters.csv"
    csv.write_text("DCGM_FI_DEV_POWER_USAGE, gauge, x\n")
    double = compile_c(REPO / "qa/doubles/hung_file.c", "-shared", "-fPIC", name="hung_file.so")
    variables = f"HWPERF_HUNG_FILE={csv} HWPERF_HUNG_WHILE={node.pmcd.dir / 'hung'}"
    launcher = f"/usr/bin/env LD_PRELOAD={double} {variables}"
    node.start(extra=f'fields_csv = "{csv}"', states=states, launcher=launcher)
    return csv


def test_a_reload_with_a_hung_csv_keeps_its_fields_and_blocks_nothing(node):
    csv = start_with_a_csv_that_can_hang(node, ["ok"])
    agent = node.pmcd.agent_pid()
    (node.pmcd.dir / "hung").touch()
    csv.write_text("DCGM_FI_DEV_GPU_TEMP, gauge, x\n")
    node.pmcd.write_config(node.world.config(extra=f'fields_csv = "{csv}"\nhealth = false'))

    def has_reloaded():
        node.pmcd.tool("lock", "--only", "cpu", "--timeout", "10s", "--", "true")
        return node.value("gpu.engine.connections") == 2

    wait_for(has_reloaded, "the reload")
    node.wait("gpu.power", "gpu0", 250_500)
    assert node.values("gpu.temperature") == {}
    node.pmcd.tool("lock", "--only", "gpu", "--timeout", "10s", "--", "true")

    (node.pmcd.dir / "hung").unlink()
    node.wait("gpu.temperature", "gpu0", 45)
    assert node.pmcd.agent_pid() == agent


def test_the_agent_starts_with_a_hung_csv_and_reads_it_later(node):
    (node.pmcd.dir / "hung").touch()
    csv = start_with_a_csv_that_can_hang(node, ["degraded"])
    assert f"{csv}: its file system is not responding" in node.reason()
    node.wait("gpu.temperature", "gpu0", 45)
    node.pmcd.tool("lock", "--timeout", "10s", "--", "true")

    (node.pmcd.dir / "hung").unlink()
    node.pmcd.wait_for_state("gpu", "ok")
    node.wait("gpu.power", "gpu0", 250_500)
    assert node.values("gpu.temperature") == {}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('fields = [\n150,\n"DCGM_FI_DEV_GPU_TMP"]', "hwperf.toml:5: unknown field"),
        ('fields_csv = "/nonexistent.csv"', "/nonexistent.csv: No such file"),
    ],
)
def test_check_fails_on_a_bad_choice(tmp_path, config, cause):
    done = check(tmp_path, config)
    assert done.returncode != 0 and cause in done.stdout + done.stderr
