"""One replica under torchft. It trains for ever, and logs a digest of its weights after each step."""

import hashlib
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from tutti_ccl.torchft import ProcessGroupTutti

kind, lighthouse, log = sys.argv[1:]
limit = timedelta(seconds=3)
model = torch.nn.Linear(64, 64)
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    pg=(ProcessGroupTutti if kind == "tutti" else torchft.ProcessGroupGloo)(timeout=limit),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=2,
    timeout=5 * limit,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    lighthouse_addr=lighthouse,
    replica_id=str(os.getpid()),
)
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    manager.start_quorum()
    optimiser.zero_grad()
    (model(torch.randn(8, 64)) - 1).square().mean().backward()
    for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
        work.wait()
    if manager.should_commit():
        optimiser.step()
        with open(log, "a") as file:
            file.write(f"{manager.current_step()} {hashlib.sha256(model.weight.detach().numpy()).hexdigest()}\n")
    time.sleep(0.02)
