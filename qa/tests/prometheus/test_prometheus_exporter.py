"""dcgm-exporter's series, through a real pmcd, pmproxy and Prometheus, on simulated GPUs.

The labels are those of the exporter's rendermetrics, and the values are what DCGM was told to give.
"""

import json
import os
import re
from pathlib import Path

import pytest

from harness import wait_for
from harness.gpu import A100, DRIVER
from harness.prometheus import address

pytestmark = [pytest.mark.prometheus, pytest.mark.xdist_group("prometheus-exporter")]

GPU_0 = "GPU-00000000-0000-4000-8000-000000000000"
# GPU 0, in DCGM's units, by a pattern of the field's names.
PLANTED = {
    "sm_clock": 1980,
    "mem(ory)?_clock": 2619,
    "memory_temp": 52,
    "gpu_temp": 45,
    "power_usage": 250.5,
    "pcie_replay_counter": 3,
    "gpu_util(ization)?": 75,
    "mem_copy_util(ization)?": 20,
    "enc_util(ization)?": 5,
    "dec_util(ization)?": 6,
    "xid_errors": 13,
    "fb_free": 80384,
    "fb_used": 1024,
    "fb_reserved": 512,
    "nvlink_bandwidth_total": 37,
    "vgpu_license_status": 1,
    "uncorrectable_remapped_rows": 0,
    "correctable_remapped_rows": 4,
    "row_remap_failure": 0,
    "gr_engine_active": 0.7,
    "pipe_tensor_active": 0.25,
    "dram_active": 0.4,
    "pcie_tx_bytes": 100 << 20,
    "pcie_rx_bytes": 200 << 20,
}


def by_device(site, name):
    found = site.prometheus.query(name)
    return sorted((s["gpu"], s.get("GPU_I_ID", ""), s.get("hpc_job", ""), v) for s, v in found)


def expect(site, name, *rows):
    try:
        wait_for(lambda: by_device(site, name) == list(rows), name, 90)
    except TimeoutError:
        assert by_device(site, name) == list(rows)


def test_a_series_has_the_exporters_labels_and_no_others(site):
    query = 'DCGM_FI_DEV_POWER_USAGE{GPU_I_ID="1", hpc_job="8"}'
    [(labels, _)] = wait_for(lambda: site.prometheus.query(query), "job 8")
    assert labels == {
        "__name__": "DCGM_FI_DEV_POWER_USAGE",
        "job": "hwperf",
        "instance": address(site.pmcd),
        "gpu": "2",
        "UUID": "GPU-00000002-0000-4000-8000-000000000000",
        "pci_bus_id": "00000000:1A:00.0",
        "device": "nvidia2",
        "modelName": A100,
        "GPU_I_PROFILE": "3g.40gb",
        "GPU_I_ID": "1",
        "Hostname": os.uname().nodename,
        "hostname": os.uname().nodename,
        "DCGM_FI_DRIVER_VERSION": DRIVER,
        "hpc_job": "8",
    }
    [(free, _)] = wait_for(lambda: site.prometheus.query('DCGM_FI_DEV_POWER_USAGE{gpu="0"}'), "0")
    assert {*labels} - {*free} == {"GPU_I_PROFILE", "GPU_I_ID", "hpc_job"} and {*free} < {*labels}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("DCGM_FI_DEV_GPU_TEMP", (45, 60, 45, 45)),
        ("DCGM_FI_DEV_GPU_TEMP_CELSIUS", (45, 60, 45, 45)),
        ("DCGM_FI_DEV_POWER_USAGE", (250.5, 300, 250.5, 250.5)),
        ("DCGM_FI_DEV_FB_USED", (1024, 2048, 100, 200)),
        ("DCGM_FI_PROF_SM_ACTIVE", [pytest.approx(share) for share in (0.6, 0.6, 0.3, 0.1)]),
        ("DCGM_FI_DEV_GPU_UTIL", (75, 50)),
    ],
)
def test_each_device_has_the_value_that_dcgm_gave(site, name, values):
    devices = ("0", "", ""), ("1", "", "7"), ("2", "1", "8"), ("2", "2", "")
    expect(site, name, *((*device, v) for device, v in zip(devices, values, strict=False)))


def test_one_links_field_and_the_xid_code(site):
    site.prometheus.expect('DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_L1{gpu="0"}', "gpu", {"0": 11})
    site.prometheus.expect('DCGM_FI_DEV_XID_ERRORS{gpu="0"}', "err_code", {"13": 13})


def test_a_shared_gpu_has_a_series_for_each_job_while_that_lasts(site):
    name = 'DCGM_FI_DEV_GPU_TEMP{gpu="0"}'
    (site.mapping / "0").write_text("7\n8\n")
    try:
        expect(site, name, ("0", "", "7", 45), ("0", "", "8", 45))
    finally:
        (site.mapping / "0").unlink()
    expect(site, name, ("0", "", "", 45))


@pytest.mark.parametrize("n", range(3))
def test_every_field_of_nvidias_lists(site, n):
    if not site.csvs:
        pytest.skip("set HWPERF_TEST_DATA, for dcgm-exporter's lists")
    names = re.findall(r"(?mi)^(dcgm_\w+) *, *(?:gauge|counter)", site.csvs[n].read_text())
    assert len(names) > 15
    for name in names:
        query = f'list{n}:{name}{{gpu="0"}}'
        short = re.sub("^dcgm_(fi_(dev|prof)_)?", "", name.lower())
        if short == "total_energy_consumption":
            # In mJ, and the GPU draws 250.5 W.
            [(_, total)] = wait_for(lambda query=query: site.prometheus.query(query), name)
            later = site.pmcd.value("hwperf.gpu.energy", "gpu0")
            assert 9e6 < total <= later
            continue
        [value] = (value for pattern, value in PLANTED.items() if re.fullmatch(pattern, short))
        label = "uuid" if name.islower() else "UUID"
        site.prometheus.expect(query, label, {GPU_0: pytest.approx(value)})


def test_every_query_of_nvidias_dashboard_has_data(site):
    file = os.environ.get("HWPERF_TEST_DCGM_DASHBOARD")
    if not (file and site.csvs):
        pytest.skip("set HWPERF_TEST_DATA, and HWPERF_TEST_DCGM_DASHBOARD to the dashboard's JSON")
    dashboard = json.loads(Path(file).read_text().replace("DCGM_FI_", "list0:DCGM_FI_"))
    choices = {}
    for variable in dashboard["templating"]["list"]:
        if asked := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            found = wait_for(lambda asked=asked: site.prometheus.query(asked[1]), asked[1])
            choices[variable["name"]] = "|".join({labels[asked[2]] for labels, _ in found})
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) >= 8
    for query in queries:
        filled = re.sub(r"\$(\w+)", lambda name: choices[name[1]], query)
        wait_for(lambda filled=filled: site.prometheus.query(filled), filled)
