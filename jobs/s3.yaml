# A nightly job on a cluster: name your own bucket, then `redraft submit jobs/s3.yaml --address URL`.
input:
  paths: [s3://my-bucket/contracts/]
  on_changed: redo
output:
  path: s3://my-bucket/rewritten/contracts/
model:
  name: Qwen/Qwen3-4B-Instruct-2507
prompt:
  user: "Rewrite the following clause in plain English. Keep every number, date and name.\n\n{text}"
chunking:
  max_tokens: 600
cache:
  url: s3://my-bucket/caches
  domain: contracts
workers:
  gpus: 1
  max: 16
limits:
  max_worker_hours: 100
