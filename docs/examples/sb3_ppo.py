"""Stock Stable-Baselines3 PPO, on difference rewards. Run: python sb3_ppo.py [steps]"""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from marl_wrappers.sb3 import make_vec_env

steps = int(float(sys.argv[1])) if len(sys.argv) > 1 else 600_000
agents = 3

venv = make_vec_env(
    "MultiRover-v0", n_envs=32, reward="difference", env_kwargs={"n_agents": agents}
)
normalised = VecNormalize(venv)
model = PPO(
    "MlpPolicy",
    normalised,
    n_steps=25,
    batch_size=200 * agents,
    n_epochs=4,
    learning_rate=lambda remaining: 6e-3 * remaining,
    seed=0,
)
# SB3 counts one step for each agent.
model.learn(steps * agents, callback=venv.policy_callback())

judge = make_vec_env(
    "MultiRover-v0", n_envs=100, reward="team", seed=1, env_kwargs={"n_agents": agents}
)
judge = VecNormalize(judge, training=False, norm_reward=False)
judge.obs_rms = normalised.obs_rms
mean_return, _ = evaluate_policy(model, judge, n_eval_episodes=judge.num_envs, deterministic=False)
print(f"team return: {mean_return:.1f}")
