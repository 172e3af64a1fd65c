"""Direct preference optimization (Rafailov et al., arXiv:2305.18290), on any plan.

torchrun --standalone --nproc-per-node 2 examples/dpo.py studies/tiny-cpu.yaml
"""

import sys

import torch
from torch.nn.functional import logsigmoid

import autopar

BETA, STEPS = 0.1, 10


def dpo_loss(log_probs, batch):
    """The rows alternate: a chosen answer, and then the rejected answer to the same prompt."""
    rewards = BETA * (log_probs - batch["reference_log_probs"]).sum(1)
    return -logsigmoid(rewards[0::2] - rewards[1::2]).mean()


def preference_pairs(step, pairs, tokens):
    """Stands for your data. After a prompt that counts up, the chosen answer goes on counting."""
    generator = torch.Generator().manual_seed(step)  # Every rank draws the same batch.
    chosen = (torch.randint(64, (pairs, 1), generator=generator) + torch.arange(tokens)) % 64
    is_prompt = torch.arange(tokens) < tokens // 2
    rejected = torch.where(is_prompt, chosen, torch.randint(64, chosen.shape, generator=generator) + 64)
    input_ids = torch.stack([chosen, rejected], 1).flatten(0, 1)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(is_prompt, -100)}


def train(job):
    model, losses = autopar.parallelize(job), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        batch = preference_pairs(step, job.training.global_batch_size // 2, job.training.seq_len)
        batch["reference_log_probs"] = model.log_probs(batch, reference=True)
        losses.append(model.forward_backward(batch, loss_fn=dpo_loss, group_size=2))
        model.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    losses = train(autopar.load_job(sys.argv[1], ["training.reference_model=true", *sys.argv[2:]]))
    torch.distributed.destroy_process_group()
