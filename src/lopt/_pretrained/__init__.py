"""The architecture of `lopt.pretrained()`: SOAP's direction, with a step size that it finds itself.

The update rule is written once, for JAX and PyTorch alike. It treats every tensor as a stack of
matrices, and a step has three parts:

1. `direction.measure` takes the sizes of each stack's gradients and values.
2. `rule.decide` chooses the hyperparameters of all the model's matrices at once.
3. `direction.move` computes each stack's update.

Every few steps `direction.refresh_bases` follows, and updates the stack's eigenvectors.

The rule itself imports no JAX:

- `constants`: Its tuned numbers.
- `array_library`: The few operations that it needs of JAX or PyTorch.
- `moments`: What is kept for each matrix, and which of its sides have eigenvectors.
- `rate_schedule`: The warm-up and the decay of the rate over a run.
- `trained`: The test of whether a matrix is trained or newly initialised.
- `control`: The hand-written hyperparameters, and their learned corrections.
- `rule`: Clipping, and everything else that takes all the matrices together.
- `direction`, `bases`: The preconditioned update of one stack, and its eigenvectors.

These files run it in JAX, as `lopt.torch` does in PyTorch:

- `auto_soap`: The optimizer, `AutoSoap`, with its settings and its state.
- `jax_step`: One step, on JAX's arrays.
- `jax_stacks`: The sorting of leaves into stacks, and the loop over a large stack's parts.
- `packed_state`: How a matrix's state is packed into arrays of the parameter's shape.

`versions` defines `lopt.pretrained`. `shipped` finds its files in `weights/`, without JAX, and
`retired/` holds the architectures of v1 and v2.
"""
