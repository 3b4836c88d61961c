"""A LightningModule. Its argument names a fault, and `# blame: FAULT` marks the line."""

import sys
import time

import lightning
import torch
from torch.utils.data import DataLoader, Dataset

fault = sys.argv[1]
torch.set_num_threads(1)


class Points(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        if fault == "slow-items":
            time.sleep(0.02)  # blame: slow-items
        return torch.randn(32), torch.randn(1)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.outputs = []

    def training_step(self, batch, number):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        for _ in range(600 if fault == "anomaly" else 0):
            loss = loss * 1
        if fault == "leak":
            self.outputs.append(torch.ones(4_000_000))  # blame: leak
            time.sleep(0.1)
        if fault == "memory" and number == 2:
            torch.empty(1 << 46)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, number):
        self.log("valid", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return DataLoader(Points(), batch_size=8, shuffle=True)  # blame: memory


trainer = lightning.Trainer(
    max_epochs=3, limit_val_batches=2, accelerator="cpu", detect_anomaly=fault == "anomaly"
)
validation = DataLoader(Points(), batch_size=8, num_workers=1)
trainer.fit(Model(), val_dataloaders=validation)  # blame: anomaly
