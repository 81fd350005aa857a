# The first of two steps. simplify-then-proofread.yaml reads its output.
input:
  paths: [data/letters/]
output:
  path: ../out/simplified
model:
  name: ibm-granite/granite-4.0-350m
prompt:
  user: "Rewrite this text in plain English. Keep every number. Reply with the new text only.\n\n{text}"
chunking:
  by: paragraph
checks:
  on_flag: keep_source # a paragraph whose rewrite fails a check stays as it was
cache:
  url: ../out/caches
