"""Saves modules to disk, and loads them with checks.

`modules.py` has `save` and `load`. A saved module is a pair of files (`pairs.py`): the bytes of its
leaves (`leaves.py`), and a manifest that describes them (`manifest.py`).
"""
