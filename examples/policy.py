"""Trains a recurrent policy on a memory game, for many seeds at once.

An episode opens with a cue, 0 or 1, and ends at a random later step. Only the last action is
rewarded, if it repeats the cue. The policy acts one step at a time, then learns from the whole
rollout in one call, where `resets` keeps the episodes apart.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jax_seqops as so

SEEDS, GAMES, STEPS, HIDDEN, UPDATES = 8, 32, 24, 16, 120
OPTIMISER = optax.adam(2e-2)


class Rollout(NamedTuple):
    """`[games, steps, ...]`. `resets` marks an episode's first step, and `dones` its last."""

    observations: jax.Array
    resets: jax.Array
    dones: jax.Array
    actions: jax.Array
    rewards: jax.Array


def policy(
    params: Any, observations: jax.Array, h: Any, resets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    y, h = so.gru(params["gru"], observations, h, resets=resets)
    return y @ params["head"], h


def play(params: Any, key: jax.Array) -> Rollout:
    def step(carry: tuple, key: jax.Array) -> tuple[tuple, Rollout]:
        h, cue, reset = carry  # The step after a `done` is a reset.
        cue_key, end_key, action_key = jax.random.split(key, 3)
        cue = jnp.where(reset, jax.random.randint(cue_key, (GAMES,), 0, 2), cue)
        observation = jnp.where(reset[:, None], jax.nn.one_hot(cue, 2), 0)
        logits, h = policy(params, observation[:, None], h, reset[:, None])
        action = jax.random.categorical(action_key, logits[:, 0])
        done = ~reset & jax.random.bernoulli(end_key, 0.25, (GAMES,))
        reward = jnp.where(done, jnp.where(action == cue, 1.0, -1.0), 0)
        return (h, cue, done), Rollout(observation, reset, done, action, reward)

    start = so.init_state(params["gru"], GAMES), jnp.zeros(GAMES, int), jnp.ones(GAMES, bool)
    _, steps = jax.lax.scan(step, start, jax.random.split(key, STEPS))
    return jax.tree.map(lambda array: array.swapaxes(0, 1), steps)


def loss(params: Any, rollout: Rollout) -> jax.Array:
    logits, _ = policy(params, rollout.observations, None, rollout.resets)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, rollout.actions)
    return (rollout.rewards * surprise).mean()


def train(key: jax.Array) -> jax.Array:
    """The share of episodes won at each update."""

    def update(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        params, state = carry
        rollout = play(params, key)
        changes, state = OPTIMISER.update(jax.grad(loss)(params, rollout), state)
        won = jnp.mean(rollout.rewards > 0, where=rollout.dones)
        return (optax.apply_updates(params, changes), state), won

    init_key, play_key = jax.random.split(key)
    params = {"gru": so.init_rnn(init_key, "gru", 2, HIDDEN), "head": jnp.zeros((HIDDEN, 2))}
    return jax.lax.scan(
        update, (params, OPTIMISER.init(params)), jax.random.split(play_key, UPDATES)
    )[1]


if __name__ == "__main__":
    won = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), SEEDS))
    for seed, curve in enumerate(won):
        print(f"seed {seed}: won {curve[0]:.0%} of episodes at first, and {curve[-1]:.0%} at last")
