"""PPO in one file, in CleanRL's manner. Run: python single_file_ppo.py [steps]

It knows nothing of teams. The lines marked CHANGE are all that difference rewards take.
"""

import sys

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import nn
from torch.distributions import Categorical

from marl_wrappers.vector import AgentsAsEnvs, DifferenceReward  # CHANGE

TOTAL_STEPS = int(float(sys.argv[1])) if len(sys.argv) > 1 else 600_000
TEAMS, ROLLOUT, EPOCHS, MINIBATCHES = 32, 25, 4, 4
DISCOUNT, TRACE, CLIP, LEARNING_RATE = 0.99, 0.7, 0.2, 3e-3

torch.manual_seed(0)
envs = gymnasium.make_vec("marl_envs:MultiRover-v0", TEAMS, autoreset_mode=AutoresetMode.SAME_STEP)
envs = AgentsAsEnvs(DifferenceReward(envs, policy="supplied"))  # CHANGE


def network(outputs):
    inputs = envs.single_observation_space.shape[0]
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def scaled(observations):
    return torch.tensor(observations) / 4


actor, critic = network(envs.single_action_space.n), network(1)
parameters = [*actor.parameters(), *critic.parameters()]
optimiser = torch.optim.Adam(parameters, LEARNING_RATE)
observations = scaled(envs.reset(seed=0)[0])

updates = TOTAL_STEPS // (TEAMS * ROLLOUT)
for update in range(updates):
    optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
    rollout, team_return = [], 0.0
    with torch.no_grad():
        for _ in range(ROLLOUT):
            policy = Categorical(logits=actor(observations))
            actions = policy.sample()
            envs.set_action_probs(policy.probs)  # CHANGE
            seen, rewards, terminated, truncated, info = envs.step(actions)
            team_return += info["team_reward"].mean()  # CHANGE: the rewards themselves average zero
            ended, reached = terminated | truncated, seen.copy()
            if ended.any():
                reached[ended] = np.stack(info["final_obs"][ended])
            values, next_values = critic(observations)[:, 0], critic(scaled(reached))[:, 0]
            errors = (
                torch.tensor(rewards).float()
                + DISCOUNT * next_values * torch.tensor(~terminated)
                - values
            )
            rollout.append(
                (
                    observations,
                    actions,
                    policy.log_prob(actions),
                    values,
                    errors,
                    torch.tensor(ended),
                )
            )
            observations = scaled(seen)

    inputs, actions, old_log_probs, values, advantages, ended = map(
        torch.stack, zip(*rollout, strict=True)
    )
    for time in reversed(range(ROLLOUT - 1)):
        advantages[time] += DISCOUNT * TRACE * advantages[time + 1] * ~ended[time]
    targets = advantages + values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    batch = [x.flatten(0, 1) for x in (inputs, actions, old_log_probs, advantages, targets)]

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            inputs, actions, old_log_probs, advantages, targets = (x[rows] for x in batch)
            ratios = (Categorical(logits=actor(inputs)).log_prob(actions) - old_log_probs).exp()
            gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = 0.5 * (critic(inputs)[:, 0] - targets).square().mean() - gain.mean()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimiser.step()

print(f"team return: {team_return:.1f}")
