"""Lightning's Trainer under FSDP, on a stack of PyTorch's own encoder layers."""

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn


class Encoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(2))
        self.model = nn.Sequential(nn.Embedding(32000, 1024), *layers, nn.Linear(1024, 32000))

    def training_step(self, tokens):
        loss = nn.functional.cross_entropy(self.model(tokens).flatten(0, 1), tokens.flatten())
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


strategy = FSDPStrategy(auto_wrap_policy={nn.TransformerEncoderLayer})
trainer = lightning.Trainer(
    devices=8,
    strategy=strategy,
    precision="bf16-mixed",
    max_steps=5,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Encoder(), torch.utils.data.DataLoader(torch.randint(0, 32000, (160, 1024)), batch_size=4))
