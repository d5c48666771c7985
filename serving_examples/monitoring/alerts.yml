# Prometheus rules for a sparse server. docs/metrics.md says how to set the thresholds.
groups:
  - name: nsa_rocm
    rules:
      - alert: NsaRocmBudgetTooSmall
        expr: |
          sum by (model_name) (rate(nsa_rocm_dropped_mass_sum[10m]))
            / sum by (model_name) (rate(nsa_rocm_dropped_mass_count[10m])) > 0.08
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} drops {{ $value | humanizePercentage }} of its attention"
          description: Evaluate recent requests with `nsa-rocm eval --prompts`, or raise budget_share.

      - alert: NsaRocmGuardKeepsHeadsExact
        expr: |
          sum by (model_name) (rate(nsa_rocm_exact_queries_total{reason="guard"}[10m]))
            > sum by (model_name) (rate(nsa_rocm_sparse_queries_total[10m]))
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The guard keeps most KV heads of {{ $labels.model_name }} exact"
          description: The answers are safe, but sparse attention may be slower than exact.
