"""SOAP's family: Adam in the eigenbases of a matrix's gradient, as a baseline and as learned.

`eigenbases` has what the two share, and `transformation` is the plain algorithm for optax. The
pretrained architecture is `controller`, which sets the knobs of `rule` along a `timetable`.
"""
