groups:
  - name: llm-recover
    rules:
      - alert: LlmReplicaUnreachable
        expr: up{job="llm-recover"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. After exit status 75 its GPU needs a reset."
      - alert: LlmRecoveryIsSlow
        expr: llm_recover_recovering == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has had no serving engine for a minute."
      - alert: LlmRequestsFail
        expr: increase(llm_recover_requests_failed_total{code=~"422|5.."}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ends requests with {{ $labels.code }}."
      - alert: LlmReplicaUnprotected
        expr: llm_recover_shadows_ready < llm_recover_shadows_wanted and llm_recover_serving == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks a shadow."
      - alert: LlmEnginesKeepFailing
        expr: sum without (cause, path) (increase(llm_recover_recoveries_total{cause!="planned"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recovers again and again. Run `llm-recover failures`."
      - alert: LlmDeviceError
        expr: sum without (cause, path) (increase(llm_recover_recoveries_total{cause="device"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} discarded its weights after a GPU error."
      - alert: LlmReplicaNeedsAttention
        expr: llm_recover_alerts > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has an alert. Run `llm-recover status`."
