# Writes each document of a corpus anew in four styles, as training data.
input:
  paths: [data/corpus.jsonl]
output:
  path: ../out/data-set
model:
  name: ibm-granite/granite-4.0-350m
prompt:
  variants:
    child: "{text}\n\nExplain the text above to a child."
    article: "{text}\n\nRewrite the text above as a short entry in an encyclopedia."
    faq: "{text}\n\nWrite three questions about the text above, each with its answer."
    summary: "{text}\n\nSum up the text above in two sentences."
sampling:
  temperature: 0.7
  top_p: 0.9
checks: # a new style may change the length and the layout, and leave numbers out
  min_length_ratio: 0.2
  max_length_ratio: 4
  numbers: false
  structure: false
