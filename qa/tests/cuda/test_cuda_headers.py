"""The library's idea of NVIDIA's interfaces, against NVIDIA's headers, and its own exports."""

import re

from harness import REPO, cuda, run

ABI = (REPO / "cuda/src/cupti/abi.rs").read_text()
DRIVER = (REPO / "cuda/src/spans/ffi.rs").read_text()
# CUDA 10.2 has the fourth version of the kernel record, and the first of the others.
OLDEST_KERNEL_RECORD = 4
FIELD_SIZES = {"kind": 4, "start": 8, "end": 8, "correlationId": 4}


def assert_in_c(release, conditions):
    lines = ["#include <cupti.h>", "#include <stddef.h>"]
    lines += [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    compiler = "cc", "-fsyntax-only", *cuda.include_flags(release), "-xc", "-"
    run(*compiler, input="\n".join(lines))


def test_constants(release):
    found = re.findall(r"const ((?:CUPTI|CUDA_[SE]|CU_)\w+): u32 = (\d+);", ABI + DRIVER)
    assert len(found) >= 19
    # CUDA 11.8 has no callbacks for CUPTI's own state.
    found = [(name, value) for name, value in found if release != "11.8" or "STATE" not in name]
    assert_in_c(release, [f"{name} == {value}" for name, value in found])


def test_the_versions_of_releases_and_the_place_of_a_fatal_errors_result():
    header = (cuda.toolkit(cuda.RECORDED_RELEASE) / "include/cupti_version.h").read_text()
    for name, release in ("11", "11.0"), ("12_5", "12.5"):
        [version] = re.findall(rf"CUDA_{name}_VERSION: u32 = (\d+)", ABI)
        assert f"v{version} : CUDA Toolkit {release}\n" in header
    [offset] = re.findall(r"STATE_RESULT: usize = (\d+)", ABI)
    assert_in_c(
        cuda.RECORDED_RELEASE, [f"offsetof(CUpti_StateData, notification.result) == {offset}"]
    )


def test_every_version_of_every_record_has_the_fields_where_they_are_read(release):
    pattern = r"const (\w+): Layout = Layout { start: (\d+), end: (\d+), correlation: (\d+) }"
    layouts = {name: offsets for name, *offsets in re.findall(pattern, ABI)}
    assert layouts.keys() == cuda.RECORD_TYPES.keys()
    site, correlation = re.findall(r"const CALLBACK_\w+: usize = (\d+)", ABI)
    conditions = [
        f"offsetof(CUpti_CallbackData, callbackSite) == {site}",
        f"offsetof(CUpti_CallbackData, correlationId) == {correlation}",
    ]
    for name, offsets in layouts.items():
        types = cuda.record_types(release, cuda.RECORD_TYPES[name])
        oldest = OLDEST_KERNEL_RECORD if name == "KERNEL" else 1
        assert oldest in types
        for (field, size), offset in zip(FIELD_SIZES.items(), (0, *offsets), strict=True):
            for record in (types[version] for version in types if version >= oldest):
                conditions.append(f"offsetof({record}, {field}) == {offset}")
                conditions.append(f"sizeof((({record} *)0)->{field}) == {size}")
    assert_in_c(release, conditions)


def test_exactly_the_calls_that_start_gpu_work_are_watched(release):
    header = (cuda.toolkit(release) / "include/cupti_driver_cbid.h").read_text()
    calls = {
        int(number): name for name, number in re.findall(r"CBID_(cu[A-Z0-9]\w+) *= *(\d+)", header)
    }
    work = r"cu(Launch(?!HostFunc)|GraphLaunch|Memcpy|Memset)"
    ranges = re.findall(r"(\d+)\.\.=(\d+)", ABI)
    watched = {call for first, last in ranges for call in range(int(first), int(last) + 1)}
    expected = {name for name in calls.values() if re.match(work, name)}
    assert {calls[call] for call in watched & calls.keys()} == expected


def test_the_real_cupti_has_every_function_that_is_used(release):
    used = set(re.findall(r'c"(cupti\w+)"', (REPO / "cuda/src/cupti/ffi.rs").read_text()))
    symbols = run("nm", "-D", cuda.real_cupti(release)).stdout
    assert len(used) > 10 and used <= set(re.findall(r" T (\w+)", symbols))


def test_the_library_exports_only_its_interface_and_needs_only_the_c_library():
    declared = re.findall(r"(hwperf_span_\w+)\(", (REPO / "cuda/include/hwperf_cuda.h").read_text())
    exported = run("nm", "-D", "--defined-only", "-j", cuda.LIBRARY).stdout.split()
    assert set(exported) == {"InitializeInjection", *declared}
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", cuda.LIBRARY).stdout)
    assert "libc" in needed and set(needed) <= {"libc", "libdl", "libpthread", "libgcc_s", "ld"}
