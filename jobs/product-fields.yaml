# Turns each description in a product sheet into fields.
input:
  paths: [data/products.xlsx]
  text_column: description
output:
  path: ../out/product-fields
model:
  name: ibm-granite/granite-4.0-350m
prompt:
  user: |-
    {name}: {description}

    Describe this product in JSON, with a short "headline", the "room" that it is for, and up to three "keywords".
sampling:
  json_schema:
    type: object
    properties:
      headline: {type: string, maxLength: 80}
      room: {enum: [kitchen, bedroom, bathroom, office, garden]}
      keywords: {type: array, items: {type: string, maxLength: 30}, maxItems: 3}
    required: [headline, room, keywords]
    additionalProperties: false
