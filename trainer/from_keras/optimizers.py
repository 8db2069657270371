"""What a compiled model's optimizers have done so far."""

import keras

from trainer.backend import compile_internals, optimizer_internals
from trainer.backend.held_optimizers import held_optimizers, parts_of


def state_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Without its rates, which follow the script and not the checkpoint."""
    rates = {id(optimizer_internals.own_rate(part)) for part in parts_of(optimizer)}
    return [variable for variable in optimizer.variables if id(variable) not in rates]


def steps_taken(model: keras.Model, has_own_step: bool) -> int:
    if model.optimizer is not None and compile_internals.is_for_other_weights(model.optimizer, model.weights):
        return 0
    optimizers = held_optimizers(model).values() if has_own_step else [model.optimizer]
    members = [part for each in optimizers if each is not None for part in parts_of(each)]
    return max((int(member.iterations.numpy()) for member in members), default=0)
