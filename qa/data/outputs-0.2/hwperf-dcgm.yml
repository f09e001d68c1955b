# Written by `hwperf prometheus`, which replaces it.
groups:
  - name: hwperf-dcgm
    interval: 30s
    rules:
      - record: hwperf:dcgm_gpu:info
        expr: |-
          group without (instid, instname, units, bus_id, model, minor, busy_time, uuid) (label_replace(label_replace(label_replace(label_replace(hwperf_gpu_available == 1, "UUID", "$1", "uuid", "(.+)"), "device", "nvidia$1", "gpu", "(.+)"), "modelName", "$1", "model", "(.+)"), "Hostname", "$1", "hostname", "(.+)"))
