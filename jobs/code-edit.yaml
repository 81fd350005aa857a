# Renames a function in each row, and flags code that keeps the old name or no longer parses.
input:
  paths: [data/functions.parquet]
output:
  path: ../out/code-edit
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # runs anywhere, and is too small for real work
prompt:
  user: |-
    Rename the function `{old_name}` to `{new_name}` and print the whole code again with no other change.

    ```python
    {text}```
checks:
  required: '\b{new_name}\b'
  forbidden: '\b{old_name}\b'
  parses: python
  max_changed: 0.2
