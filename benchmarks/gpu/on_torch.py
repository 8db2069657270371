"""PyTorch Lightning as a contender.

It gets ready batches in pinned memory, TF32 as TensorFlow has it, fused optimizers and attention, sparse embeddings and
channels-last images, and no logger, bar or checkpoints.
"""

from functools import partial

import lightning
import torch
from lightning_fit import Ready
from timing import Stopwatch, peak_megabytes
from works import EPOCHS

from gpu import torch_models
from gpu.contender import wait_for_turn

OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, lr=1e-3, fused=True),
    "adagrad": partial(torch.optim.Adagrad, lr=1e-3, initial_accumulator_value=0.1),
    "momentum": partial(torch.optim.SGD, lr=1e-3, momentum=0.9, fused=True),
    "clipped-adamw": partial(torch.optim.AdamW, lr=1e-4, weight_decay=0.004, fused=True),
}


class Classifier(lightning.LightningModule):
    def __init__(self, work, compile_mode):
        super().__init__()
        self.watch = Stopwatch()
        self.work, self.model, self.total = work, torch_models.like(work.model), 0.0
        self.mean_loss = torch.compile(self._mean_loss, mode=compile_mode) if compile_mode else self._mean_loss

    def _mean_loss(self, inputs, labels):
        return torch.nn.functional.cross_entropy(self.model(inputs).flatten(0, -2), labels.flatten())

    def configure_optimizers(self):
        return OPTIMIZERS[self.work.optimizer](self.parameters())

    def on_before_optimizer_step(self, optimizer):
        if self.work.optimizer == "clipped-adamw":
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def training_step(self, batch, index):
        loss = self.mean_loss(*batch)
        self.total = self.total + loss.detach()
        return loss

    def on_train_batch_end(self, *_):
        if self.watch.first is None:
            float(self.total)  # Waits for the device.
            self.watch.step_ended()

    def on_train_epoch_end(self):
        self.watch.epoch_ended(float(self.total) / self.work.steps)
        self.total = 0.0


def contend(work, accelerator, compile_mode=None):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    batches = [(torch.as_tensor(x), torch.as_tensor(y).long()) for x, y in work.batches()]
    if accelerator == "gpu":
        batches = [(x.pin_memory(), y.pin_memory()) for x, y in batches]
    precision = {"float32": "32-true", "mixed_bfloat16": "bf16-mixed"}[work.precision]
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, precision=precision, benchmark=True, max_epochs=EPOCHS, barebones=True
    )
    trainer.fit(Classifier(work, compile_mode), Ready(batches))


def peak_since_last_call():
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


if __name__ == "__main__":
    work, tiny, options = wait_for_turn()
    Stopwatch.peak = staticmethod((lambda: peak_megabytes() * 2**20) if tiny else peak_since_last_call)
    contend(work, "cpu" if tiny else "gpu", **options)
