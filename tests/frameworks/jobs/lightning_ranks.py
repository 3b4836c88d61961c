"""Two ranks that Lightning starts itself, of which the second fails."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        if number == 5 and self.global_rank == 1:
            raise ValueError("a label is out of range")  # blame: death
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False)
trainer.fit(Model(), DataLoader(torch.ones(80, 4), 4))
