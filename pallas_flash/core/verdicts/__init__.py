"""Finds the verdicts of a `mask_mod` without visiting every pair.

`search` is the way in. The other modules bound what a function can return on one block.
"""
