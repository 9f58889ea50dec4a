"""A trainer hands each step's weights to rollout actors, two on every node of a Ray cluster.

The policy learns to name the largest of 8 numbers. `ray.init()` joins the cluster that RAY_ADDRESS
names, or starts one. To try two nodes on one host: python scripts/local_ray.py python THIS_FILE
"""

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensorshm

tensorshm.ray.register()

STEPS, EPISODES = 80, 256
Weights = dict[str, torch.Tensor]
Episodes = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def make_policy() -> torch.nn.Module:
    return torch.nn.Linear(8, 8)


def checksum(weights: Weights) -> float:
    return sum(it.cpu().double().sum().item() for it in weights.values())


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy = make_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.3)

    @ray.method(tensor_transport="tensorshm")
    def weights(self) -> Weights:
        return self.policy.state_dict()

    def learn(self, *rollouts: tuple[Episodes, float]) -> float:
        assert {it for _, it in rollouts} == {checksum(self.policy.state_dict())}
        seen, chosen, rewards = map(torch.cat, zip(*(it for it, _ in rollouts), strict=True))
        likelihoods = torch.distributions.Categorical(logits=self.policy(seen)).log_prob(chosen)
        self.optimizer.zero_grad()
        (likelihoods * (rewards.mean() - rewards)).mean().backward()
        self.optimizer.step()
        return rewards.mean().item()


@ray.remote(num_cpus=0)
class Rollout:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.policy = make_policy().requires_grad_(False)

    @ray.method(tensor_transport="tensorshm")
    def play(self, weights: Weights) -> tuple[Episodes, float]:
        self.policy.load_state_dict(weights, assign=True)  # It runs on the shared memory itself.
        seen = torch.randn(EPISODES, 8)
        chosen = torch.distributions.Categorical(logits=self.policy(seen)).sample()
        return (seen, chosen, (chosen == seen.argmax(1)).float()), checksum(weights)


def main() -> None:
    ray.init()
    nodes = [it["NodeID"] for it in ray.nodes() if it["Alive"]]
    trainer = Trainer.remote()
    rollouts = [
        Rollout.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
            seed
        )
        for seed, node in enumerate(nodes * 2, 1)
    ]
    for _ in range(STEPS):
        weights = trainer.weights.remote()
        reward = ray.get(trainer.learn.remote(*(it.play.remote(weights) for it in rollouts)))
    print(f"{len(rollouts)} rollout actors on {len(nodes)} nodes had the trainer's weights")
    print(f"in each of {STEPS} steps, and the reward rose to {reward:.2f}")


if __name__ == "__main__":
    main()
