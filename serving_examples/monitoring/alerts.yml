# Prometheus rules for a sparse server. docs/sparse.md says how to set the thresholds.
groups:
  - name: nsa_rocm
    rules:
      - alert: NsaRocmBudgetTooSmall
        expr: |
          sum by (model_name) (rate(nsa_rocm_dropped_mass_sum[10m]))
            / sum by (model_name) (rate(nsa_rocm_dropped_mass_count[10m])) > 0.25
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model_name }} estimates {{ $value | humanizePercentage }} of its attention"
          description: Evaluate recent requests with `nsa-rocm eval --prompts`, or raise the budget.

      - alert: NsaRocmDecodeReadsManyKeys
        expr: |
          1 - sum by (model_name) (rate(nsa_rocm_kv_tokens_skipped_total{phase="decode"}[10m]))
            / sum by (model_name) (rate(nsa_rocm_kv_tokens_total{phase="decode"}[10m])) > 0.5
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Decode in {{ $labels.model_name }} reads {{ $value | humanizePercentage }} of the keys"
          description: >-
            Sparse decode gains little. If most generated queries are exact, their reason says why.
            Otherwise the draws are large, and may be slower than exact attention.

      - alert: NsaRocmPrefillReadsManyKeys
        expr: |
          1 - sum by (model_name) (rate(nsa_rocm_kv_tokens_skipped_total{phase="prefill"}[10m]))
            / sum by (model_name) (rate(nsa_rocm_kv_tokens_total{phase="prefill"}[10m])) > 0.7
          and sum by (model_name) (rate(nsa_rocm_prefill_dropped_mass_count[10m])) > 0
          and sum by (model_name) (rate(nsa_rocm_sparse_queries_total[10m]))
            > sum by (model_name) (rate(nsa_rocm_exact_queries_total{reason="prompt"}[10m]))
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Prefill in {{ $labels.model_name }} reads {{ $value | humanizePercentage }} of the keys"
          description: The draws are large, so sparse prefill may be slower than exact.
