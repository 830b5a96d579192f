"""The architecture of `lopt.pretrained()`: SOAP's direction, with a step size that it finds itself.

The rule is written once, for JAX and PyTorch alike, against the few operations of `arrays`. A step
has three parts. `direction.measure` takes the sizes of each stack of matrices, `rule.decide`
chooses the knobs of all the model's matrices at once, and `direction.move` makes each stack's step.
Now and then `direction.turn` follows, and renews the stack's eigenvectors.

`optimizer`, `step`, `stacks` and `records` are the rule's form for JAX. The rest imports no JAX.
"""
