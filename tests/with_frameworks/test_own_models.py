"""Models and data that are not the starters'."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

from runtime.keras import loop as keras_loop
from runtime.pytorch import loop as pytorch_loop
from runtime.samples import Data

FEATURES = np.random.default_rng(0).normal(size=(17, 4)).astype(np.float32)
POINTS = Data([(row, row.sum()) for row in FEATURES])


def squared_error(outputs, targets):
    return (outputs[:, 0] - targets) ** 2


def train_pytorch(options, model, data=POINTS, loss=squared_error, **others):
    def sgd(model, options):
        return torch.optim.SGD(model.parameters(), 0.1)

    pytorch_loop.train(options, lambda _: data, lambda *_: model, sgd, loss=loss, **others)


def train_keras(options, build, data=POINTS, rate=0.1, **others):
    others.setdefault("loss", lambda targets, outputs: squared_error(outputs, targets))
    optimizer = lambda _: keras.optimizers.SGD(rate)  # noqa: E731
    keras_loop.train(options, lambda _: data, lambda *_: build(), optimizer, **others)


def test_a_compiled_module_learns_what_the_plain_one_does(flags, metrics_of):
    class Notes(nn.Module):
        def forward(self, inputs):
            self.compiled = self.compiled or torch.compiler.is_compiling()
            return inputs

    runs = []
    for tuning in ([], ["--compile-model"]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1), Notes())
        model[2].compiled = False
        train_pytorch(options := flags("--epochs", "2", *tuning), model)  # 8, 8 and 1 samples
        assert model[2].compiled == bool(tuning)
        runs.append([line["loss"] for line in metrics_of(options)])
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)


def test_a_compiled_module_keeps_its_fp32_part_in_fp32(flags):
    class Exact(nn.Linear):
        def forward(self, inputs):
            with torch.autocast("cpu", enabled=False):
                return super().forward(inputs)

    weights = []
    for tuning in ([], ["--compile-model"]):
        nn.init.zeros_((model := Exact(4, 1, bias=False)).weight)
        train_pytorch(flags("--steps", "2", "--precision", "bf16", *tuning), model)
        weights.append(model.weight.detach())
    torch.testing.assert_close(*weights)


def test_a_keras_model_under_xla_learns_what_the_plain_one_does(flags, metrics_of):
    class Notes(keras.layers.Layer):
        def call(self, inputs):
            compiled.append(tf.__internal__.get_enclosing_xla_context() is not None)
            return inputs

    def build():
        return keras.Sequential([keras.layers.BatchNormalization(), Notes(), keras.layers.Dense(1)])

    runs = []
    for tuning in ([], ["--compile-model"]):
        compiled = []
        train_keras(options := flags("--epochs", "2", "--micro-batch", "5", *tuning), build)
        assert any(compiled) == bool(tuning)
        runs.append([line["loss"] for line in metrics_of(options)])
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)


def test_a_lazy_module_trains(flags, metrics_of):
    train_pytorch(options := flags("--epochs", "9"), nn.LazyLinear(1))
    assert metrics_of(options)[-2]["loss"] < 0.05


def test_a_keras_subclass_that_cannot_be_stored_trains_and_keeps_its_weights(flags, metrics_of):
    class Own(keras.Model):
        def __init__(self, odd):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, inputs):
            return self.dense(inputs)

    train_keras(options := flags("--epochs", "9"), lambda: Own(object()))
    assert metrics_of(options)[-2]["loss"] < 0.05
    assert (options.run_dir / "model" / "model.weights.h5").exists()


def test_sequences_of_different_lengths_train_with_a_collate_function(flags, metrics_of):
    def pad(samples):
        tokens, targets = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(targets)

    data = Data([(torch.ones(n % 3 + 1).long(), n % 3 + 1.0) for n in range(16)], collate=pad)
    options = flags("--epochs", "9")
    train_pytorch(options, nn.EmbeddingBag(2, 1, mode="sum", padding_idx=0), data)
    assert metrics_of(options)[-1]["loss"] < 0.01


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_masked_padding_counts_in_neither_the_loss_nor_the_metrics(flags, metrics_of, precision):
    def build():
        embedding = keras.layers.Embedding(2, 2, "zeros", mask_zero=True)
        return keras.Sequential([embedding, keras.layers.Dense(2)])

    train_keras(
        options := flags("--precision", precision),
        build,
        Data([(np.array([1, 0, 0, 0]), np.array([1, 0, 0, 0]))] * 8),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None),
        metrics={"accuracy": keras.metrics.sparse_categorical_accuracy},
    )
    [line] = metrics_of(options)
    assert (line["loss"], line["accuracy"]) == pytest.approx((np.log(2), 0))


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        (lambda outputs, targets: squared_error(outputs, targets).mean(), [], "for each sample"),
        (lambda outputs, targets: (outputs - targets) ** 2, [], "every output with every target"),
        (squared_error, ["--micro-batch", "1"], "Batch normalisation needs two samples"),
    ],
)
def test_what_would_train_wrongly_is_refused(flags, capsys, loss, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        train_pytorch(
            flags(*arguments), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), loss=loss
        )
    assert message in capsys.readouterr().err


def test_when_fp16_skips_the_first_step_the_momentum_stays_at_zero(flags):
    optimizers = []

    def sgd(model, options):
        optimizers.append(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True))
        return optimizers[0]

    def overflowing(outputs, targets):
        torch.full((64, 4), 7.0)  # leaves something in memory that is about to be used again
        return 1e3 * squared_error(outputs, targets)

    options = flags("--precision", "fp16", "--steps", "1")
    pytorch_loop.train(
        options, lambda _: POINTS, lambda *_: nn.Linear(4, 64), sgd, loss=overflowing
    )
    assert [each["momentum_buffer"].any() for each in optimizers[0].state.values()] == [False] * 2


@pytest.mark.parametrize(("side", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_a_strided_kernel_that_is_larger_than_its_input_avoids_bf16(flags, side, dtype):
    # The garbage that bf16 gives there depends on what is in memory, so the type is what is tested.
    model = nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.Flatten(), nn.LazyLinear(1))
    seen = []
    for layer in model[1:]:
        layer.register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    train_pytorch(flags("--precision", "bf16"), model, Data([(torch.ones(2, side, side), 1.0)] * 8))
    assert seen[-2:] == [dtype, torch.bfloat16]


def test_batch_normalisation_survives_a_last_batch_of_one(flags, metrics_of):
    train_pytorch(options := flags(), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    assert [line["samples"] for line in metrics_of(options)] == [8, 8, 1]


def test_a_model_that_uses_view_trains_without_channels_last(flags, metrics_of):
    class Classic(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    data = Data([(torch.ones(3, 4, 4), 1.0)] * 8)
    with pytest.raises(RuntimeError, match="channels_last=False"):
        train_pytorch(flags(), Classic(3, 2, 3), data)
    train_pytorch(options := flags(), Classic(3, 2, 3), data, channels_last=False)
    assert len(metrics_of(options)) == 1


@pytest.mark.parametrize(("loading", "share"), [(0.0, 0.0), (3.0, 0.75)])
def test_the_wait_for_data_is_recorded_and_advice_is_given_when_it_is_high(
    flags, metrics_of, monkeypatch, loading, share
):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Slow(list):
        def __getitem__(self, index):
            clock[0] += loading / 8
            return super().__getitem__(index)

    def one_second(outputs, targets):
        clock[0] += 1
        return squared_error(outputs, targets)

    train_pytorch(options := flags(), nn.Linear(4, 1), Data(Slow(POINTS.train[:16])), one_second)
    assert [line["data_wait"] for line in metrics_of(options)] == [share] * 2
    log = (options.run_dir / "logs" / "rank-0.log").read_text()
    assert ("Raise --loader-processes" in log) == (share > 0)
