"""Other people's learned optimizers, for `lopt.load_published`: Celo2, Celo and VeLO.

All three run one small MLP on the same thirty features of each parameter, which is `update_rule`.
`celo2` orthogonalises its output, and `scheduled` has the two that steer it with an LSTM. They were
trained on Haiku's layouts, in which `haiku_layout` presents a model's tensors.

Where a paper and its authors' code (amoudgl/celo) differ, these follow the code.
"""
