"""Trains a small model under Lightning, or under a stage of DeepSpeed's ZeRO, and prints some of its outputs."""

import json
import os
import sys

import torch

framework, rank = sys.argv[1], int(os.environ["RANK"])
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
data = torch.randn(64, 16)
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)

if framework == "lightning":
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            loss = (self.network(batch) - 1).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return optimiser

    model = Model()
    model.network = network
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=8))
else:
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": int(framework[-1]), "stage3_param_persistence_threshold": 0},
    }
    network, *_ = deepspeed.initialize(model=network, optimizer=optimiser, config=config)
    for batch in data[rank::2].split(8):
        network.backward((network(batch) - 1).square().mean())
        network.step()

with torch.no_grad():
    outputs = network(data[:8]).flatten().tolist()
if rank == 0:
    print("result:", json.dumps(outputs), flush=True)
