# Maintains the cache that cached.yaml uses. It needs no GPU. Each night:
#
#   redraft cache build jobs/nightly.yaml --from 'out/runs/*'
#   redraft cache prune jobs/nightly.yaml --keep 7
#
# `redraft cache evaluate jobs/nightly.yaml` replays the run named below.
input:
  paths: [data/notices.parquet]
output:
  path: ../out/runs/notices
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
prompt:
  user: "Rewrite the following notice in plain English.\n\n{text}"
cache:
  url: ../out/caches
  domain: notices
  max_mb: 1024
  max_age_days: 90
