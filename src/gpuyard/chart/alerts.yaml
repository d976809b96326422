# Prometheus' alerting rules for gpuyard's server and agents.
groups:
  - name: gpuyard-gpus
    rules:
      - alert: GpuFault
        expr: gpuyard_gpu_fault{kind!~"Disabled|Repair|NeedsService"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} at {{ $labels.address }} on {{ $labels.instance }} has a fault: {{ $labels.kind }}"
          description: "`gpuyard gpu status` on that host says what it calls for."
      - alert: GpuNeedsService
        expr: gpuyard_gpus_needing_service > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the GPUs on {{ $labels.node }} stay out until a person comes"
          description: "`gpuyard gpu report GPU` on that host gathers what the vendor asks for."
      - alert: GpuHot
        expr: max by (instance, address, model) (gpuyard_gpu_temperature_celsius) > 90
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} at {{ $labels.address }} on {{ $labels.instance }} is at {{ $value }} degrees Celsius"
          description: Check the host's fans and air flow.
      - alert: GpuReadingsStale
        expr: time() - gpuyard_reading_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has not read its GPUs for over 10 minutes"
          description: The driver may hang. Run `gpuyard doctor` on that host.
  - name: gpuyard-queue
    rules:
      - alert: GpuRepairStopped
        expr: gpuyard_repair_breaker_open == 1
        labels: {severity: critical}
        annotations:
          summary: Too many GPUs failed at once, so all repair has stopped
          description: Find the common cause, and then close the circuit breaker.
      - alert: GpuRepairStuck
        expr: gpuyard_repair_turn_age_seconds > 1800
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has not finished its {{ $labels.step }} in 30 minutes"
          description: It holds up the repair of other hosts. Look at its console.
      - alert: ManyGpusUnavailable
        expr: sum by (job) (gpuyard_gpus{state="unavailable"}) / sum by (job) (gpuyard_gpus) > 0.25
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the GPUs take no work"
          description: "`gpuyard nodes` gives the reasons."
      - alert: GpusIdleWhileJobsWait
        expr: sum by (job) (gpuyard_idle_gpus) > 0 and on (job) gpuyard_longest_wait_seconds > 1800
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Jobs hold {{ $value }} GPUs without using them, while others wait"
          description: "`gpuyard stats JOB` shows a job's use. A queue's idle policy wins such GPUs back."
      - alert: JobWaitsLong
        expr: gpuyard_longest_wait_seconds > 48 * 3600
        labels: {severity: info}
        annotations:
          summary: "A job has waited for {{ $value | humanizeDuration }}"
          description: "`gpuyard why JOB` gives the reason."
