# ranks: 2
# needs: lightning
# bug: only rank 0 logs a value with sync_dist=True, which is reduced when the epoch ends
# expect: op_mismatch, dtype_mismatch, shape_mismatch, missing_rank
# mentions: sync_dist, out of step
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
    def training_step(self, x):
        loss = self.layer(x).square().mean()
        if self.global_rank == 0:
            self.log("loss", loss, sync_dist=True, on_step=False, on_epoch=True, prog_bar=True)
        return loss
callbacks = []
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=callbacks, logger=False,
                            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=2))
