"""The architectures of earlier pretrained optimizers, which stay so that stored ones open.

The first is in `muon_controller`. The second is `soap_controller`, which sets the `soap_knobs` of
`soap_rule` along a `soap_timetable`.
"""
