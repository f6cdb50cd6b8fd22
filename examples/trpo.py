"""Run TRPO on gymnasium's CartPole until the mean return reaches the environment's reward threshold."""

import argparse
import time
from typing import NamedTuple

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, kl_divergence

import fusedopt

ENV_COUNT, DISCOUNT = 32, 0.99


class Rollout(NamedTuple):
    """The transitions of one episode per environment, concatenated."""

    states: Tensor
    actions: Tensor
    advantages: Tensor
    mean_return: float


@torch.no_grad()
def collect_rollout(envs: gymnasium.vector.VectorEnv, policy: nn.Module) -> Rollout:
    observation, _ = envs.reset(seed=int(torch.randint(1 << 30, ())))
    is_active, transitions = torch.ones(ENV_COUNT, dtype=torch.bool), []
    while is_active.any():
        state = torch.tensor(observation)
        action = Categorical(logits=policy(state)).sample()
        observation, reward, terminated, truncated, _ = envs.step(action.numpy())
        transitions.append((state, action, torch.tensor(reward, dtype=torch.float32) * is_active, is_active))
        is_active = is_active & ~torch.tensor(terminated | truncated)
    states, actions, rewards, mask = map(torch.stack, zip(*transitions, strict=True))
    returns = rewards.clone()
    for time_step in reversed(range(len(returns) - 1)):
        returns[time_step] += DISCOUNT * returns[time_step + 1]
    advantages = returns - returns.mean(1, keepdim=True)  # the baseline is the mean over environments per time step
    return Rollout(states[mask], actions[mask], advantages[mask], mean_return=rewards.sum(0).mean().item())


def update_policy(optimizer: fusedopt.ConjugateGradient, policy: nn.Module, rollout: Rollout) -> None:
    old_distribution = Categorical(logits=policy(rollout.states).detach())

    def closure() -> tuple[Tensor, Tensor]:
        new_distribution = Categorical(logits=policy(rollout.states))
        ratio = (new_distribution.log_prob(rollout.actions) - old_distribution.log_prob(rollout.actions)).exp()
        return -(ratio * rollout.advantages).mean(), kl_divergence(old_distribution, new_distribution).mean()

    optimizer.step(closure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100, help="the maximum number of policy updates")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    envs = gymnasium.make_vec("CartPole-v1", ENV_COUNT)
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = fusedopt.ConjugateGradient(policy.parameters(), max_distance=0.01, hvp_reg_coeff=1e-2)
    start_time = time.perf_counter()
    for update_number in range(1, args.updates + 1):
        rollout = collect_rollout(envs, policy)
        elapsed_seconds = time.perf_counter() - start_time
        print(f"{elapsed_seconds:5.1f} s  update {update_number:3}  mean return {rollout.mean_return:5.1f}", end="  ")
        if rollout.mean_return >= envs.spec.reward_threshold:
            print("solved")
            break
        update_policy(optimizer, policy, rollout)
        step_record = optimizer.last_step
        print(
            f"{step_record.status.name}  KL {step_record.distance:.4f}  backtracks {step_record.backtracks}", flush=True
        )


if __name__ == "__main__":
    main()
