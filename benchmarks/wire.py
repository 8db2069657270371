"""Counts the bytes that two hosts send in a step, over those of one all-reduce of the gradients.

The hosts are network namespaces, so it needs root and iproute2.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import forks
from namespaces import Network, bytes_sent
from timing import header, row

HOSTS, BATCH, STEPS = 2, 64, 10  # The steps of an epoch. The second epoch is counted.
WEIGHTS = 512


def job():
    import keras
    import numpy as np
    import tensorflow as tf

    from callbacks import Lambda
    from trainer import Module, Sharded, Trainer, Weighted
    from trainer.backend import devices

    hardware = devices.find("cpu", "auto", None)

    class Work(Module):
        """The width of its input does not change its weights."""

        def __init__(self, form, width, batches, terms=False):
            self.form, self.shape, self.batches, self.terms = form, (width, WEIGHTS), batches, terms

        def build(self):
            layers = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(WEIGHTS, "tanh"), keras.layers.Dense(1)]
            return keras.Sequential([keras.Input(self.shape), *layers])

        def loss(self, batch, training):
            errors = self.model(batch, training=training)[:, 0] - 1
            if self.terms:
                return Weighted(errors**2, tf.ones_like(errors)) + Weighted(abs(errors), batch[:, 0, 0])
            return errors**2

        def data(self, split):
            if split != "train":
                return None
            if self.form == "arrays":
                return np.ones((BATCH * self.batches, *self.shape), "float32")

            def dataset(rows):
                return tf.data.Dataset.from_tensors(tf.ones((rows, *self.shape))).repeat(self.batches)

            return Sharded(lambda shard: dataset(BATCH // shard.count)) if self.form == "Sharded" else dataset(BATCH)

    def between_epochs(form, width=1, terms=False, **options):
        marks = []
        module = Work(form, width, STEPS * options.get("accumulate", 1), terms)
        mark = Lambda(on_epoch_end=lambda run: marks.append(bytes_sent()))
        batch_size = BATCH if form == "arrays" else None
        Trainer(max_epochs=2, batch_size=batch_size, callbacks=[mark], progress=False, **options).fit(module)
        return marks[1] - marks[0], module.model.count_params()

    def bare(count):
        """TensorFlow's own all-reduce of that many floats, with its headers."""
        context = tf.distribute.get_replica_context
        reduce = tf.function(lambda: hardware.strategy.run(lambda: context().all_reduce("sum", tf.ones([count]))))
        reduce()
        before = bytes_sent()
        for _ in range(STEPS):
            reduce()
        return bytes_sent() - before

    sent = {
        "Arrays": between_epochs("arrays"),
        "Arrays, each batch 4 times the gradients": between_epochs("arrays", 32),
        "A dataset, as large": between_epochs("dataset", 32),
        "`Sharded`, as large": between_epochs("Sharded", 32),
        "Arrays, `accumulate=8`": between_epochs("arrays", accumulate=8),
        "`Sharded`, as large, `accumulate=8`": between_epochs("Sharded", 32, accumulate=8),
        "Two `Weighted` terms": between_epochs("arrays", terms=True),
        "`shard_optimizer=True`": between_epochs("arrays", shard_optimizer=True),
    }
    least = bare(sent["Arrays"][1])
    ratios = {name: count / least for name, (count, _) in sent.items()}
    Path(f"{hardware.team.rank}.json").write_text(json.dumps(ratios))


def main():
    script = Path(__file__).resolve()
    with Network(HOSTS) as network, tempfile.TemporaryDirectory() as folder, chdir(folder):
        hosts = enumerate(network.hosts)
        workers = [forks.start_worker(index, network.addresses, script, "job", network=host) for index, host in hosts]
        outputs, codes = forks.finish(workers, 900)
        if any(codes):
            sys.exit("\n".join(outputs))
        hosts = [json.loads(Path(f"{index}.json").read_text()) for index in range(HOSTS)]
    header("Two hosts", "Bytes sent in a step, over one all-reduce of the gradients")
    for name in hosts[0]:
        row(name, f"{max(host[name] for host in hosts):.2f}")


if __name__ == "__main__":
    job() if sys.argv[1:] == ["job"] else main()
