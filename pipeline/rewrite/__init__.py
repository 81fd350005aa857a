"""From rows to requests, and from generations back to rows. It needs a tokenizer, and no weights."""
