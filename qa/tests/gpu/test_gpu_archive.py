"""The default pmlogger follows the config's fields."""

from harness import dropins, gpu_details, wait_for
from harness.gpu import H100


def test_a_field_that_the_config_adds_is_archived(node):
    gpu_details.fill_in(node.build(gpus=1, models=[H100]), 0)
    node.start("nvml", 'fields = ["default", "DCGM_FI_DEV_VIDEO_CLOCK"]')
    pmcd = node.pmcd
    dropins.install(pmcd)
    with dropins.default_logger(pmcd, 0.2) as archive:
        dump = "pmdumplog", archive, "hwperf.gpu.clock.video"
        wait_for(lambda: "value 1755" in pmcd.run(*dump, check=False).stdout, "the field's value")
    assert "Warning" not in pmcd.log("pmlogger")
    archived = set(pmcd.run("pminfo", "-a", archive, "hwperf").stdout.split())
    described = pmcd.pminfo("-T", "hwperf").split("\nhwperf.")
    of_fields = {f"hwperf.{text.split()[0]}" for text in described if "DCGM field " in text}
    assert len(of_fields) > 400 and of_fields - archived <= {"hwperf.gpu.field.count"}
    assert "hwperf.gpu.proc.memory.used" not in archived
