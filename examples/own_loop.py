"""A training loop of your own, on any plan.

torchrun --standalone --nproc-per-node 2 examples/own_loop.py studies/tiny-cpu.yaml
"""

import sys

import torch

import autopar

job = autopar.load_job(sys.argv[1])
model = autopar.parallelize(job)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
rows, seq_len = job.training.global_batch_size, job.training.seq_len
generator = torch.Generator().manual_seed(0)  # every rank draws the same batch

for step in range(10):
    input_ids = (torch.randint(64, (rows, 1), generator=generator) + torch.arange(seq_len)) % 64
    loss = model.forward_backward({"input_ids": input_ids})
    model.clip_grad_norm(1.0)
    optimizer.step()
    optimizer.zero_grad()
    model.update_router_biases()
    if torch.distributed.get_rank() == 0:
        print(f"step {step + 1}: loss {loss:.3f}")

torch.distributed.destroy_process_group()
