# Proofreads notices, and flags each rewrite that does more than mend a few words.
input:
  paths: [data/notices.parquet]
output:
  path: ../out/proofread
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # runs anywhere, and is too small for real work
prompt:
  user: |-
    Correct any spelling and grammar mistakes in the text below. Keep everything else word for word. Reply with the corrected text only.

    {text}
checks:
  min_length_ratio: 0.9
  max_length_ratio: 1.1
  max_changed: 0.2
  negation: true
