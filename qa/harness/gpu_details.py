"""The readings that a simulated GPU has only when a test asks for them."""

from harness.gpu import DOUBLE, MIB, UNSIGNED, World

# By DCGM's field: NVML's name for a time spent throttled, and its seconds.
THROTTLE_TIMES = {
    242: ("PERF_POLICY_SYNC_BOOST", 0),
    243: ("PERF_POLICY_BOARD_LIMIT", 0),
    244: ("PERF_POLICY_LOW_UTILIZATION", 95),
    245: ("PERF_POLICY_RELIABILITY", 0),
    246: ("PERF_POLICY_TOTAL_APP_CLOCKS", 37),
    247: ("PERF_POLICY_TOTAL_BASE_CLOCKS", 37),
    1422: ("CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN", 11),
    1423: ("CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN", 12),
    1424: ("CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN", 13),
}
NVML_FIELDS = {
    "ECC_CURRENT": 1,
    "ECC_PENDING": 1,
    "ECC_SBE_AGG_TOTAL": 9,
    "ECC_DBE_AGG_TOTAL": 1,
    "PCIE_REPLAY_COUNTER": 3,
    "REMAPPED_COR": 0,
    "POWER_AVERAGE": 158_451,
    "POWER_INSTANT": 154_152,
    # These count down to the GPU's greatest working temperature, and the thresholds do not.
    "TEMPERATURE_SHUTDOWN_TLIMIT": -8,
    "TEMPERATURE_SLOWDOWN_TLIMIT": -2,
    "TEMPERATURE_MEM_MAX_TLIMIT": 0,
    "TEMPERATURE_GPU_MAX_TLIMIT": 0,
}
NVML_CALLS = {
    "vbios": "96.00.99.00.01",
    "inforom_image": "G520.0200.00.05",
    "inforom.0": "2.1",
    "inforom.1": "7.16",
    "inforom_checksum": 4660,
    "inforom_valid": 1,
    "brand": 14,
    "architecture": 9,
    "capability": "9 0",
    "compute_mode": 0,
    "persistence": 1,
    "virtualization": 1,
    "licences": "",
    "clock.0": 1980,
    "clock.3": 1755,
    **{f"max_clock.{n}": mhz for n, mhz in enumerate([1980, 1980, 2619, 1545])},
    "application_clock.0": 1980,
    "application_clock.2": 2619,
    "threshold.0": 95,
    "threshold.2": 95,
    "threshold.3": 87,
    "margin": 42,
    "power_limit": 700_000,
    "power_range": "200000 700000",
    "default_limit": 700_000,
    "bar1": f"{131072 * MIB} {MIB}",
    "memory_errors.0.0.7": 5,
    "unrepairable": 0,
    "spare_rows": "2560 4 3 2 1",
    "pcie_throughput.0": 565,
    "pcie_throughput.1": 522,
    "max_generation": 5,
    "max_width": 16,
    "generation": 4,
    "width": 8,
    "fabric": "3 0 7 170 1",
    "platform": "1122334455667788 1820425190259 4 5 1 2 3",
    "memory_nodes.0": 1,
}
# In the header's order.
SMOOTHING = {
    "ENABLED": (UNSIGNED, 1),
    "PRIV_LVL": (UNSIGNED, 2),
    "IMM_RAMP_DOWN_ENABLED": (UNSIGNED, 1),
    "APPLIED_TMP_CEIL": (DOUBLE, 1200),
    "APPLIED_TMP_FLOOR": (DOUBLE, 600),
    "MAX_PERCENT_TMP_FLOOR_SETTING": (DOUBLE, 90),
    "MIN_PERCENT_TMP_FLOOR_SETTING": (DOUBLE, 25),
    "HW_CIRCUITRY_PERCENT_LIFETIME_REMAINING": (DOUBLE, 99),
    "MAX_NUM_PRESET_PROFILES": (UNSIGNED, 5),
    "PROFILE_PERCENT_TMP_FLOOR": (DOUBLE, 50),
    "PROFILE_RAMP_UP_RATE": (DOUBLE, 20),
    "PROFILE_RAMP_DOWN_RATE": (DOUBLE, 21),
    "PROFILE_RAMP_DOWN_HYST_VAL": (UNSIGNED, 100),
    "ACTIVE_PRESET_PROFILE": (UNSIGNED, 3),
    "ADMIN_OVERRIDE_PERCENT_TMP_FLOOR": (DOUBLE, 55),
    "ADMIN_OVERRIDE_RAMP_UP_RATE": (DOUBLE, 30),
    "ADMIN_OVERRIDE_RAMP_DOWN_RATE": (DOUBLE, 31),
    "ADMIN_OVERRIDE_RAMP_DOWN_HYST_VAL": (UNSIGNED, 200),
}


def fill_in(world: World, gpu: int) -> None:
    """Answers the rest of the calls that an H100 does. DCGM gains only the throttle times."""
    world.keys |= {f"nvml.{gpu}.{key}": value for key, value in NVML_CALLS.items()}
    world.keys |= {f"nvml.{gpu}.field.DEV_{name}.0": value for name, value in NVML_FIELDS.items()}
    for field, (name, seconds) in THROTTLE_TIMES.items():
        world.keys[f"nvml.{gpu}.field.DEV_{name}.0"] = seconds * 10**9
        world.keys[f"dcgm.1.{gpu}.{field}"] = seconds * 10**9
    world.save()


def smoothing(world: World, gpu: int, misread_by_dcgm: bool = False) -> None:
    """Gives a GPU power smoothing, whose fields have other ids on drivers 575 and 580.65.

    DCGM 4.2 to 4.5 expect those ids. On another driver, their last three throttle times are
    `misread_by_dcgm` from the first three settings.
    """
    for name, (kind, value) in SMOOTHING.items():
        world.keys[f"nvml.type.PWR_SMOOTHING_{name}"] = kind
        world.keys[f"nvml.{gpu}.field.PWR_SMOOTHING_{name}.0"] = value
    if misread_by_dcgm:
        for field, (_, value) in zip((1422, 1423, 1424), SMOOTHING.values(), strict=False):
            world.keys[f"dcgm.1.{gpu}.{field}"] = value
    world.save()


def licences(world: World, gpu: int, *features: tuple[int, bool]) -> None:
    """Makes it a licensed kind of GPU, whose reply fills the whole structure: code and state."""
    world.script({f"nvml.{gpu}.licences": " ".join(f"{c} {int(s)}" for c, s in features)})


def link_replays(world: World, gpu: int, *by_link: int) -> None:
    """Replays on links before NVLink 5. DCGM's data-link field is only that of link 0."""
    for link, count in enumerate(by_link):
        world.keys[f"nvml.{gpu}.field.DEV_NVLINK_ERROR_DL_REPLAY.{link}"] = count
        world.keys[f"nvml.{gpu}.link_errors.{link}.0"] = count
    world.keys[f"nvml.{gpu}.field.DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL.0"] = sum(by_link)
    world.script({f"dcgm.1.{gpu}.429": sum(by_link), f"dcgm.1.{gpu}.499": by_link[0]})


def link5_errors(world: World, gpu: int, *by_link: int) -> None:
    """Receive errors on NVLink 5, which has none of the older counters."""
    for link, count in enumerate(by_link):
        world.keys[f"nvml.{gpu}.field.DEV_NVLINK_COUNT_RCV_ERRORS.{link}"] = count
    world.script({f"dcgm.1.{gpu}.1206": sum(by_link)})


def link_traffic(world: World, gpu: int, link: int, tx_mib: float, rx_mib: float) -> None:
    """A link's MiB a second in GPM. Only the newest driver has links from 18 on."""
    metric = f"nvml.{gpu}.gpm.NVLINK_L{link}"
    world.script({f"{metric}_TX_PER_SEC": tx_mib, f"{metric}_RX_PER_SEC": rx_mib})
