# source: https://github.com/OpenPipe/ART/pull/429
# kind: lock-deadlock
# blames: self.results.join()
# advice: task_done

"""Alternates rollouts and updates; the learner runs as a service on the event loop."""

import asyncio
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
ARMS, BATCH = 6, 32


class Service:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        self.inputs, self.results = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(self.learn())

    async def learn(self):
        while True:
            context, action, advantage = await self.inputs.get()
            chosen = self.model(context).log_softmax(-1).gather(1, action[:, None])[:, 0]
            loss = -(chosen * advantage).mean()
            self.optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.results.put_nowait({"loss": loss.item(), "norm": norm.item()})

    async def train(self, batches):
        if FIXED:
            while not self.results.empty():
                self.results.get_nowait()
                self.results.task_done()
        await self.results.join()
        for batch in batches:
            self.inputs.put_nowait(batch)
        for _ in batches:
            result = await self.results.get()
            self.results.task_done()
            yield result


@torch.no_grad()
def rollout(model, payoff):
    context = torch.randn(4 * BATCH, 20)
    action = torch.distributions.Categorical(logits=model(context)).sample()
    reward = (action == (context @ payoff).argmax(-1)).float()
    columns = (context, action, reward - reward.mean())
    return list(zip(*(column.split(BATCH) for column in columns))), reward.mean().item()


async def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    payoff = torch.randn(20, ARMS)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, ARMS))
    service = Service(model)
    for step in range(80):
        batches, reward = rollout(model, payoff)
        async for result in service.train(batches):
            if result["loss"] < -0.25:
                break
        print(f"step {step} reward {reward:.3f} loss {result['loss']:.3f}", flush=True)
    service.task.cancel()


if __name__ == "__main__":
    asyncio.run(main())
