"""A trainer for TensorFlow: write a `Module`, call `Trainer().fit(module)`, watch TensorBoard."""

from trainer import schedules
from trainer.backend import devices as _devices
from trainer.callback import Callback, Run
from trainer.data import Sharded
from trainer.fit_keras import fit_keras
from trainer.history import History
from trainer.messages import TrainerWarning
from trainer.module import Module
from trainer.range_test import RangeTest
from trainer.report import Report
from trainer.scheduled import Scheduled
from trainer.traced.recomputation import recomputed
from trainer.trainer import Trainer
from trainer.weighted import Weighted

__all__ = [
    "Callback",
    "History",
    "Module",
    "RangeTest",
    "Report",
    "Run",
    "Scheduled",
    "Sharded",
    "Trainer",
    "TrainerWarning",
    "Weighted",
    "fit_keras",
    "recomputed",
    "schedules",
]

_devices.join_slurm_step_at_first_tensor()
