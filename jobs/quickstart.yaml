# Proofreads a small folder of Markdown. Only small corrections are taken from the model's replies.
input:
  paths: [data/guide/]
output:
  path: ../out/quickstart
model:
  name: ibm-granite/granite-4.0-350m
prompt:
  user: "Correct any spelling and grammar mistakes in the text below. Keep everything else word for word. Reply with the corrected text only.\n\n{text}"
editing:
  minimal: true
