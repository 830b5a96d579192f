"""Variational Monte Carlo: K-FAC finds the ground state of the helium atom, at -2.9037 Ha.

The wavefunction ψ is a network. Its inputs are the electrons' distances from the nucleus and from
each other. The two electrons have opposite spins, so ψ is symmetric in them and never changes sign.
The terms outside the network give ψ the cusps that it must have where two particles meet.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import lopt


def distances(electrons):
    first, second = electrons.reshape(2, 3)
    return jnp.linalg.norm(jnp.stack([first, second, first - second]), axis=1)


def log_psi(network, electrons):
    r1, r2, r12 = r = distances(electrons)
    smooth = jnp.sqrt(1 + 4 * r**2) / 2  # It is flat at zero, so it leaves the cusps alone.
    symmetric = network(smooth) + network(smooth[jnp.array([1, 0, 2])])
    return -2 * (r1 + r2) + r12 / (2 + r12) + symmetric


def local_energy(network, electrons):
    r1, r2, r12 = distances(electrons)
    slope = jax.grad(log_psi, 1)(network, electrons)
    laplacian = jnp.trace(jax.hessian(log_psi, 1)(network, electrons))
    return -(laplacian + slope @ slope) / 2 - 2 / r1 - 2 / r2 + 1 / r12


# K-FAC's curvature here is the Fisher information of the density ψ². Up to a constant offset, that
# is the curvature of a normal likelihood on log ψ with a variance of 1/4. There are no targets,
# because the gradient is that of the energy and not of a likelihood.
def predict(network, walkers, key):
    return lopt.Normal(jax.vmap(log_psi, (None, 0))(network, walkers), variance=0.25)


def walk(network, walkers, key):
    """Ten Metropolis moves, which keep the walkers distributed as ψ²."""

    def move(state, key):
        proposal_key, accept_key = jr.split(key)
        old, old_log = state
        new = old + 0.35 * jr.normal(proposal_key, old.shape)
        new_log = predict(network, new, None).mean
        accept = jnp.log(jr.uniform(accept_key, old_log.shape)) < 2 * (new_log - old_log)
        return (jnp.where(accept[:, None], new, old), jnp.where(accept, new_log, old_log)), None

    start = walkers, predict(network, walkers, None).mean
    return jax.lax.scan(move, start, jr.split(key, 10))[0][0]


@eqx.filter_jit
def measure(network, walkers, key):
    walkers = walk(network, walkers, key)
    return walkers, jax.vmap(local_energy, (None, 0))(network, walkers)


kfac = lopt.KFAC(
    rate=lambda t: 0.2 / (1 + t / 200),
    momentum=0.0,
    damping=1e-3,
    norm_constraint=1e-3,
    mode="fisher_exact",
    strict=True,
)


@eqx.filter_jit
def step(network, state, walkers, key):
    walkers, energies = measure(network, walkers, key)
    # Rare walkers have huge energies. Clipping them lowers the gradient's noise.
    excess = energies - jnp.median(energies)
    limit = 5 * jnp.abs(excess).mean()
    excess = jnp.clip(excess, -limit, limit)
    weights = 2 * (excess - excess.mean())
    grads = eqx.filter_grad(lambda n: jnp.mean(weights * predict(n, walkers, None).mean))(network)
    updates, state = kfac.update(grads, state, network, predict=predict, batch=walkers)
    return eqx.apply_updates(network, updates), state, walkers


network = eqx.nn.MLP(3, "scalar", 16, 2, jnp.tanh, use_final_bias=False, key=jr.key(0))
walkers = 0.5 * jr.normal(jr.key(1), (1024, 6))
state = kfac.init(network, predict=predict, batch=walkers)
for key in jr.split(jr.key(2), 1000):
    network, state, walkers = step(network, state, walkers, key)

# The energy is measured with the network held fixed, and with no clipping.
means = []
for key in jr.split(jr.key(3), 400):
    walkers, energies = measure(network, walkers, key)
    means.append(energies.mean())
blocks = jnp.array(means).reshape(20, -1).mean(1)  # Blocks this long are nearly independent.
print(f"{blocks.mean():.5f} ± {blocks.std(ddof=1) / 20**0.5:.5f} Ha")
assert abs(blocks.mean() + 2.9037) < 0.002
