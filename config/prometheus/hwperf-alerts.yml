# hwperf's pmie rules, for Prometheus. The label `pmie` names each one's counterpart.
# The windows need a scrape at least every 2 minutes.
groups:
  - name: hwperf-alerts
    rules:
      - alert: HwperfBadConfig
        expr: hwperf_config_failed > 0
        labels: {severity: warning, pmie: bad_config}
        annotations:
          summary: "{{ $labels.hostname }}: hwperf's config is bad; `hwperf check` says why"
      - alert: HwperfSourceFailed
        expr: hwperf_source_failed > 0
        labels: {severity: warning, pmie: source_failed}
        annotations:
          summary: "{{ $labels.hostname }}: the source {{ $labels.instname }} has failed; `hwperf status` says why"
      - alert: HwperfLockHeld
        # Set the hours above the longest job that may take the lock.
        expr: >-
          hwperf_lock_user_duration > 0
          and on (job, instance) hwperf_lock_duration > 12 * 3600
        labels: {severity: warning, pmie: lock_held}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} holds a lock that has lasted long; `hwperf unlock` ends it"
      - alert: HwperfGpuLost
        expr: hwperf_gpu_available == 0
        labels: {severity: critical, pmie: gpu_lost}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} no longer answers"
      - alert: HwperfGpuReset
        expr: hwperf_gpu_recovery_action > 0
        labels: {severity: critical, pmie: gpu_reset}
        annotations:
          summary: "{{ $labels.hostname }}: the driver asks for {{ $labels.instname }} to be reset or drained, or for a reboot"
      - alert: HwperfGpuRemap
        expr: hwperf_gpu_remap_failed > 0
        labels: {severity: critical, pmie: gpu_remap}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} has failed to remap a memory row, and must be replaced"
      - alert: HwperfGpuHealth
        expr: hwperf_gpu_health_overall == 2
        labels: {severity: warning, pmie: gpu_health}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} has failed a health check"
      - alert: HwperfGpuEcc
        expr: increase(hwperf_gpu_ecc_dbe_volatile_total[5m]) > 0
        labels: {severity: critical, pmie: gpu_ecc}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} has a new uncorrectable memory error"
      - alert: HwperfGpuXid
        expr: increase(hwperf_gpu_xid_total[5m]) > 0
        labels: {severity: warning, pmie: gpu_xid}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} has a new XID error"
      - alert: HwperfGpuThermal
        expr: hwperf_gpu_throttle_active_sw_thermal > 0 or hwperf_gpu_throttle_active_hw_thermal > 0
        labels: {severity: warning, pmie: gpu_thermal}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} is throttled by heat"
      - alert: HwperfGpuThermalTime
        # In percent of the time. The counter is in nanoseconds.
        expr: 100 * rate(hwperf_gpu_throttle_time_thermal[5m]) / 1e9 > 5
        labels: {severity: warning, pmie: gpu_thermal_time}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} spent time throttled by heat"
      - alert: HwperfJetsonOvercurrent
        expr: increase(hwperf_jetson_power_overcurrent[5m]) > 0
        labels: {severity: warning, pmie: jetson_overcurrent}
        annotations:
          summary: "{{ $labels.hostname }} was throttled by over-current"
      - alert: HwperfJetsonThermal
        # Set it a little below the module's first passive trip point.
        expr: hwperf_jetson_temperature > 90
        labels: {severity: warning, pmie: jetson_thermal}
        annotations:
          summary: "{{ $labels.hostname }}: {{ $labels.instname }} is hot enough to throttle"
