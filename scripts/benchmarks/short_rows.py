"""Train on short chats at two values of `seq_len`, and compare the steps' CPU times and losses."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import autopar
from autopar.data import Batches
from autopar.launch.starting import run_ranks

MODEL = {"model_type": "llama", "vocab_size": 4096, "hidden_size": 128, "intermediate_size": 384}
MODEL |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SEQ_LENS, STEPS, LIMIT = (80, 512), 20, 1.2


def chats():
    """Tokenized chats of 30 to 80 tokens, of which the second half is the answer."""
    draws = random.Random(0)
    for _ in range(200):
        ids = draws.choices(range(MODEL["vocab_size"]), k=draws.randint(30, 80))
        yield {"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]}


def timed(jobs):
    """Returns each job's (CPU seconds, loss) of each step. The jobs take their steps in turn."""
    torch.set_num_threads(1)
    models = [autopar.parallelize(job) for job in jobs]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    batches, found = [Batches(job, MODEL["vocab_size"]) for job in jobs], [[] for _ in jobs]
    for step in range(STEPS):
        for model, optimizer, rows, steps in zip(models, optimizers, batches, found, strict=True):
            started = time.process_time()
            loss = model.forward_backward(rows.at(step, 0, 1))
            optimizer.step()
            optimizer.zero_grad()
            steps.append((time.process_time() - started, loss))
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(MODEL))
        (rows := Path(folder, "chats.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in chats()))
        training = {"global_batch_size": 8, "micro_batch_size": 4, "precision": "fp32"}
        tree = {
            "model": {"pretrained_model_name_or_path": str(config), "weights": "random"},
            "cluster": {"device": "cpu", "devices_per_node": 1},
            "data": {"path": str(rows)},
        }
        jobs = [autopar.load_job(tree | {"training": training | {"seq_len": each}}) for each in SEQ_LENS]
        pairs = list(zip(*run_ranks(timed, 1, jobs)[0], strict=True))
    ratio = median(long[0] / short[0] for short, long in pairs[2:])
    difference = max(abs(long[1] - short[1]) for short, long in pairs)
    print(f"A step at seq_len {SEQ_LENS[1]} takes {ratio:.2f}x the CPU time of one at {SEQ_LENS[0]}.")
    print(f"Over {STEPS} steps, their losses differ by at most {difference:.2g}.")
    sys.exit(ratio > LIMIT or difference > 1e-5)


if __name__ == "__main__":
    main()
