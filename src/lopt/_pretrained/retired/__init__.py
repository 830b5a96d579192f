"""The architectures of earlier pretrained optimizers, which stay so that stored ones open.

That of v1 is in `muon_controller.py`. That of v2 is `soap_controller.py`, which sets the
`soap_hyperparameters` of `soap_rule` along a `soap_schedule`.
"""
