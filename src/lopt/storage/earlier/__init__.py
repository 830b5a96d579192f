"""Migrations, which open what earlier releases stored.

`migration.py` upgrades saved states, with `kfac_states.py` for K-FAC's. `recipe_defaults.py` gives
a stored recipe the defaults that it was run with.
"""
