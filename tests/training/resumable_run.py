"""A fit of three epochs of four steps, with dropout. As a script, it receives SIGKILL while saving step 7."""

import os
import signal

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_ctr import GDCN, CTRDataModule
from tests.helpers import make_click_frame, make_trainer


class BatchRecorder(L.Callback):
    def __init__(self):
        self.batches, self.validations = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch["ids"].tolist())

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.global_step)


def make_model():
    return GDCN(embedding_dim=2, hidden_units=(8,), cross_layers=1, dropout=0.3, patience=None)


def make_data(seed=0):
    return CTRDataModule(make_click_frame(400, seed), val=make_click_frame(200, seed + 1), batch_size=100)


def make_series_checkpoint(**checkpoint_options):
    return ModelCheckpoint("checkpoints", filename="{step}", save_top_k=-1, **checkpoint_options)


def make_last_checkpoint():
    return ModelCheckpoint("checkpoints", save_top_k=0, save_last=True, every_n_train_steps=1)


class TrainingRun:
    def __init__(self, data, *callbacks, ckpt_path=None, model=None, **options):
        torch.manual_seed(1 if ckpt_path else 0)  # A resumed run must not depend on the global seed.
        self.model, self.recorder = model or make_model(), BatchRecorder()
        self.trainer = make_trainer(
            callbacks=[self.recorder, *callbacks],
            enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
            **{"max_epochs": 3, **options},
        )
        self.trainer.fit(self.model, data, ckpt_path=ckpt_path)


if __name__ == "__main__":
    save = torch.save

    def save_or_kill_process(checkpoint, file):
        if checkpoint["global_step"] == 7:
            file.write(b"truncated checkpoint")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(checkpoint, file)

    torch.save = save_or_kill_process
    TrainingRun(make_data(), make_last_checkpoint())
