# Proofreads Markdown documents piece by piece. Their front matter and code are left as they are.
input:
  paths: [data/handbooks.parquet]
output:
  path: ../out/long-documents
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # runs anywhere, and is too small for real work
prompt:
  user: |-
    Correct any spelling and grammar mistakes in the text below. Keep everything else word for word. Reply with the corrected text only.

    {text}
chunking:
  max_tokens: 128 # a larger model takes 500 to 1,000 well
checks:
  min_length_ratio: 0.9
  max_length_ratio: 1.1
