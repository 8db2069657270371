"""Callbacks for `trainer.Trainer`, written on its public API. Each keeps its state in the run's checkpoints."""

from callbacks.best import BestCheckpoint, BestModel
from callbacks.csv_log import CSVLog
from callbacks.export import ExportSavedModel
from callbacks.functions import Lambda
from callbacks.milestones import Milestones
from callbacks.mlflow import MLflow
from callbacks.monitors import EarlyStopping, ReduceOnPlateau
from callbacks.tensorboard import Histograms, LayerStats, Profiler

__all__ = [
    "BestCheckpoint",
    "BestModel",
    "CSVLog",
    "EarlyStopping",
    "ExportSavedModel",
    "Histograms",
    "Lambda",
    "LayerStats",
    "MLflow",
    "Milestones",
    "Profiler",
    "ReduceOnPlateau",
]
