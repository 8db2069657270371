"""The error for a run that has run out of memory: what takes it, and how the same run can go on with less."""

import tensorflow as tf

from trainer.fitting.parts import Parts


class OutOfMemoryError(tf.errors.ResourceExhaustedError, MemoryError):
    """Code that catches TensorFlow's error or Python's catches it too."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple:
        return type(self), (self.message,)


def explained(parts: Parts, ending: str) -> OutOfMemoryError:
    """`ending` says where the run stopped, and what was saved."""
    return OutOfMemoryError(f"Out of memory on {parts.setup.built.hardware}. {ending}")
