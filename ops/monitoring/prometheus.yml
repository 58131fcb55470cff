# One `dispatcher serve`, started with ROLEBOX_METRICS=1, speaks for its whole fleet. Give each fleet a job of its own,
# with a name that starts with "dispatcher".
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dispatcher
    authorization:
      credentials_file: token # beside this file, with the value of ROLEBOX_WEB_TOKEN
    static_configs:
      - targets: ["web:8750"]
