"""The default strategy, `suffix`: it drafts what followed the longest matches of the end of a row."""
