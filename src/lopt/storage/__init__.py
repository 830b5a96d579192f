"""Every file that lopt writes and reads back. docs/formats.md says what each holds.

`modules.py` has `save` and `load`. A saved module is a pair of files (`pairs.py`): the bytes of its
leaves (`leaves.py`), and a manifest that describes them (`manifest.py`).

`run_files.py`, `sweep_files.py` and `comparison_file.py` are the formats of a run's folder, a
sweep's and a comparison's results, and `run_rows.py` reads those as a table. None of these four
imports JAX.
"""
