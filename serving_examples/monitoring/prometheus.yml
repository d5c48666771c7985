# Scrapes one server on this machine. SGLang's port is 30000, and it needs --enable-metrics.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: engine
    static_configs:
      - targets: ["127.0.0.1:8000"]
