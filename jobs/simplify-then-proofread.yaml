# The second step. Its input is the first step's output, so {text} is the simplified text.
input:
  paths: [../out/simplified]
output:
  path: ../out/simplified-proofread
model:
  name: ibm-granite/granite-4.0-350m
prompt:
  user: "Correct the spelling mistakes in this text. Reply with the corrected text only.\n\n{text}"
editing:
  minimal: true
