# Like notices.yaml, but it drafts from the domain's cache and leaves its own outputs there.
# Run it, then run it again with --output out/again: the second run takes fewer steps for the same text.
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
