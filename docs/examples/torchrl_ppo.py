"""Multi-agent PPO in TorchRL, on difference rewards. Run: python torchrl_ppo.py [steps]"""

import sys

import pettingzoo
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper, SerialEnv, TransformedEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators

import marl_envs  # noqa: F401
from marl_wrappers.parallel import ExposeCounterfactuals
from marl_wrappers.torchrl import DifferenceReward

steps = int(float(sys.argv[1])) if len(sys.argv) > 1 else 50_000
GROUP, AGENTS, FEATURES, TEAMS, EPISODE = "predator", 3, 6, 8, 25


def make_env():
    env = ExposeCounterfactuals(pettingzoo.make("parallel", "PredatorPrey-v0"))
    return PettingZooWrapper(env, categorical_actions=True)


def network(outputs, key):
    layers = MultiAgentMLP(
        FEATURES, outputs, AGENTS, centralized=False, share_params=True, depth=2, num_cells=64
    )
    return TensorDictModule(layers, [(GROUP, "observation")], [(GROUP, key)])


torch.manual_seed(0)
env = TransformedEnv(SerialEnv(TEAMS, make_env), DifferenceReward(GROUP))  # Or ParallelEnv.
env.set_seed(0)

actor = ProbabilisticActor(
    network(5, "logits"),
    in_keys={"logits": (GROUP, "logits")},
    out_keys=[env.action_key],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
    default_interaction_type="random",
)
objective = ClipPPOLoss(actor, network(1, "state_value"))
objective.set_keys(
    action=env.action_key,
    reward=env.reward_key,
    value=(GROUP, "state_value"),
    done=(GROUP, "done"),
    terminated=(GROUP, "terminated"),
)
objective.make_value_estimator(ValueEstimators.GAE, gamma=0.9, lmbda=0.5)
optimiser = torch.optim.Adam(objective.parameters(), 3e-3)

for _ in range(steps // (TEAMS * EPISODE)):
    with torch.no_grad():
        rollout = env.rollout(EPISODE, actor)
        objective.value_estimator(rollout, params=objective.critic_network_params)
    for _ in range(4):
        losses = objective(rollout.reshape(-1))
        optimiser.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
        optimiser.step()

print(f"team return: {rollout['next', GROUP, 'info', 'team_reward'].sum(1).mean():.1f}")
