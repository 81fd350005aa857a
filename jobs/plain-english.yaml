# Puts contract clauses into plain English. The words may change; amounts, dates and prohibitions may not.
input:
  paths: [data/clauses.parquet]
output:
  path: ../out/plain-english
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # runs anywhere, and is too small for real work
prompt:
  user: |-
    Rewrite the following clause in plain English. Keep every number, date and address.

    {text}
checks:
  min_length_ratio: 0.3
  negation: true
  unchanged: true
  forbidden: '(?i)\b(hereinafter|hereunder|thereof|notwithstanding|pursuant)\b'
