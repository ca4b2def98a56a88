# Merge this into your Prometheus configuration.
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: llm-recover
    scrape_interval: 15s
    # Pods, not the Service: a replica that is not ready has the most to tell.
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: llm-recover;http
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
