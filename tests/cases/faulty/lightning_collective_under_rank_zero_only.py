# ranks: 2
# needs: lightning
# bug: a callback under rank_zero_only gathers from all ranks
# expect: op_mismatch, missing_rank
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
    def training_step(self, x):
        loss = self.layer(x).square().mean()
        return loss
class Report(lightning.Callback):
    @lightning.pytorch.utilities.rank_zero_only
    def on_train_epoch_end(self, trainer, model):  # <- cause
        print(model.all_gather(torch.ones(1)))  # <- here
callbacks = [Report()]
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=callbacks, logger=False,
                            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=2))
