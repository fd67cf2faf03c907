"""The three workloads in Keras on JAX, run by the Python of an environment of its own.

    python -m benchmarks.keras_peer WORKLOAD STEPS_PER_EXECUTION DATA.npz

It writes a line with its peak memory when ready and after each epoch, and then waits for a line.
Where Keras's defaults differ from torch's, torch's are given. Images are channels-last, as is
Keras's habit.
"""

import os
import sys

import keras
import numpy as np
from keras import layers

from benchmarks.peak import peak_megabytes


def mlp():
    hidden = [layers.Dense(width, activation="relu") for width in (128, 64)]
    return keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(2)])


def cnn():
    x = images = keras.Input((28, 28, 1))
    for channels in (16, 32):
        x = layers.Conv2D(channels, 3, padding="same")(x)
        x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        x = layers.MaxPooling2D(2)(layers.ReLU()(x))
    return keras.Model(images, layers.Dense(10)(layers.Flatten()(x)))


class Position(layers.Layer):
    def build(self, shape):
        self.position = self.add_weight(shape[1:], keras.initializers.RandomNormal(stddev=0.02))

    def call(self, x):
        return x + self.position


def transformer(dropout=0.3):
    def add_and_normalise(x, branch):
        return layers.LayerNormalization(epsilon=1e-5)(x + layers.Dropout(dropout)(branch))

    patches = keras.Input((41, 16))
    x = Position()(layers.Dense(16)(patches))
    for _ in range(3):
        x = add_and_normalise(x, layers.MultiHeadAttention(4, 4, dropout=dropout)(x, x))
        hidden = layers.Dropout(dropout)(layers.Dense(128, activation="gelu")(x))
        x = add_and_normalise(x, layers.Dense(16)(hidden))
    return keras.Model(patches, layers.Dense(96)(layers.Flatten()(x)))


def wait_for_turn(*_):
    print(peak_megabytes(), flush=True)
    if not sys.stdin.readline():
        os._exit(0)  # The race is over.


def main(name, steps_per_execution, path):
    model = {"mlp": mlp, "cnn": cnn, "transformer": transformer}[name]()
    with np.load(path) as data:
        x, y, parameters, batch_size = (data[key] for key in ("x", "y", "parameters", "batch_size"))
    if sum(np.prod(weight.shape) for weight in model.trainable_weights) != parameters:
        raise SystemExit(f"The Keras {name} does not have the torch model's parameters.")
    if x.ndim == 4:
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    classes = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.AdamW(1e-3, weight_decay=0.01, epsilon=1e-8),
        classes if y.ndim == 1 else "mse",
        steps_per_execution=int(steps_per_execution),
        jit_compile=True,
    )
    # Keras has read the epoch's loss by then, so JAX has no work left in its queue.
    lap = keras.callbacks.LambdaCallback(on_epoch_end=wait_for_turn)
    wait_for_turn()
    model.fit(x, y, batch_size=int(batch_size), epochs=10_000, verbose=0, callbacks=[lap])


if __name__ == "__main__":
    main(*sys.argv[1:])
