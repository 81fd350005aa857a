"""Excel workbooks, as tables of the text that their cells show."""
