# Proofreads 16 made-up notices. The model is small enough for any laptop, and too small for real work.
input:
  paths: [data/notices.parquet]
output:
  path: ../out/notices
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
prompt:
  user: "Correct the spelling mistakes in this text. Reply with the corrected text only.\n\n{text}"
