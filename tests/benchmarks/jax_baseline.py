"""The grid rules as plain `jax.jit(jax.vmap(...))`: what a researcher would write without us.

It checks no input. Episodes all last 25 steps, so it resets the batch from the host when they
end, which is cheaper than the usual reset-and-select inside every step.
"""

import jax
import jax.numpy as jnp
import numpy as np

MOVES = jnp.array([[0, 0], [-1, 0], [1, 0], [0, 1], [0, -1]])
GRID_SIZE = 10
TIME_LIMIT = 25


def move(cells, actions):
    return jnp.clip(cells + MOVES[actions], 0, GRID_SIZE - 1)


def rover_rules(agents, targets, actions, key):
    agents = move(agents, actions)
    distance = jnp.abs(agents[:, None] - targets[None]).sum(-1).min(0).sum()
    shared = (agents[:, None] == agents[None]).all(-1).sum()
    return agents, targets, -(distance + (shared - len(agents)) / 2)


def predator_rules(agents, targets, actions, key):
    agents = move(agents, actions)
    targets = move(targets, jax.random.randint(key, (1,), 0, 5))
    return agents, targets, 10.0 * (jnp.abs(agents - targets).max(-1) <= 1).sum()


class JaxBatch:
    def __init__(self, task, num_envs, n_agents, with_table):
        rules = {"MultiRover-v0": rover_rules, "PredatorPrey-v0": predator_rules}[task]
        n_entities = n_agents + (n_agents if rules is rover_rules else 1)
        others = np.array([np.delete(np.arange(n_entities), i) for i in range(n_agents)])

        def observe(agents, targets):
            offsets = jnp.concatenate([agents, targets])[others] - agents[:, None]
            return offsets.reshape(n_agents, -1).astype(jnp.float32)

        def reset(key):
            key, draw = jax.random.split(key)
            # Cells may repeat: drawing distinct ones would slow the baseline down several times.
            cells = jax.random.randint(draw, (n_entities, 2), 0, GRID_SIZE)
            return cells[:n_agents], cells[n_agents:], key

        def step(state, actions):
            agents, targets, key = state
            key, draw = jax.random.split(key) if rules is predator_rules else (key, key)
            moved, moved_targets, reward = rules(agents, targets, actions, draw)
            if with_table:

                def entry(agent, action):
                    return rules(agents, targets, actions.at[agent].set(action), draw)[2]

                row = jax.vmap(entry, (None, 0))
                table = jax.vmap(row, (0, None))(jnp.arange(n_agents), jnp.arange(5))
                reward = reward - table.mean(-1)
            return (moved, moved_targets, key), observe(moved, moved_targets), reward

        self._reset, self._step = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))
        self.state = self._reset(jax.random.split(jax.random.key(0), num_envs))
        self._steps = 0

    def step(self, actions):
        self.state, observations, rewards = self._step(self.state, actions)
        self._steps += 1
        if self._steps % TIME_LIMIT == 0:
            self.state = self._reset(self.state[2])
        return jax.block_until_ready((observations, rewards))
