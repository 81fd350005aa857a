"""Finds where a sequence of tokens has occurred before, so that drafters can propose what followed it.

There are three levels to search: the row's own context (`matches`), this job's outputs (`dynamic`), and the domain's
stored cache (`static`). A *pattern* is the tokens to look up, newest first. A *follower* is the token after a match.
Compiled code refers to a follower by its memory address, so that it can treat the matches of all levels alike.
"""
