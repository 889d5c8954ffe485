rule_files: [alerts.yml]

scrape_configs:
  - job_name: nodegate
    scrape_interval: 15s
    # nodes.yml holds `- targets: ["10.0.1.11:10271", ...]`. docs/monitoring.md shows discovery through Kubernetes.
    file_sd_configs:
      - files: [nodes.yml]
