"""Searching for the fastest tiles on the user's own device, and using those that were found.

Every call goes through `lookup`, `keys` and `file`. The rest runs only when the user asks for a search.
"""
