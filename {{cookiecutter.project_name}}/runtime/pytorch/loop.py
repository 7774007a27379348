"""The PyTorch training loop. Every worker runs all of it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runtime import machine
from runtime.metrics import Derived, Logs, Metrics, describe
from runtime.options import Options
from runtime.plan import Plan, derive_seed
from runtime.pytorch.device import Device
from runtime.pytorch.loader import Loader
from runtime.pytorch.strategies import connect
from runtime.pytorch.trainer import Objective, PerSample, Trainer, fetch_rows
from runtime.pytorch.weights import load_weights, save_weights
from runtime.run import Run, running
from runtime.samples import Data
from runtime.schedule import Schedule, constant
from runtime.team import anyone, check_weights

log = logging.getLogger(__name__)
# Called on every worker with the step or epoch. If any returns True, all stop and save.
Hook = Callable[[nn.Module, int, Logs], bool | None]


def train(
    options: Options,
    load_data: Callable[[Options], Data],
    build_model: Callable[[Data, Options], nn.Module],
    build_optimizer: Callable[[nn.Module, Options], Optimizer],
    *,
    loss: PerSample,
    metrics: Mapping[str, PerSample] | None = None,
    derived_metrics: Derived | None = None,
    schedule: Schedule = constant,
    prepare: Callable[[Any], Any] | None = None,
    max_gradient_norm: float | None = None,
    after_step: Hook | None = None,
    after_epoch: Hook | None = None,
) -> None:
    """Train, validate after each epoch, and save. docs/your-model.md explains the arguments."""
    objective = Objective(loss, metrics or {}, prepare)
    with running(options) as run:
        device = Device.claim(run.cluster, options.precision)
        team = connect(run.cluster, device)
        device.seed(derive_seed(options.seed, "data"))
        data = load_data(options)
        data.check(options.evaluate)
        plan = options.plan(len(data.train), team.size)
        loader = Loader(data.train, run, device)
        first_share = plan.share(1, team.rank, team.size)
        machine.check_shared_memory(loader.shared_bytes(first_share) * run.cluster.local_size)

        device.seed(derive_seed(options.seed, "model"))
        model = build_model(data, options)
        if options.weights:
            load_weights(model, options.weights)
        run.begin(
            team,
            plan,
            device.place.type,
            device.precision,
            validation_samples=data.validation_samples,
            weights=sum(each.numel() for each in model.parameters()),
        )
        trainer = Trainer(
            model,
            lambda placed: build_optimizer(placed, options),
            objective,
            team,
            device,
            options.seed,
            max_gradient_norm,
        )
        record = Metrics(team, run.folder, [*objective.metrics], fetch_rows, derived_metrics or {})

        def validate(step: int, epoch: int) -> Logs:
            return _validate(run, plan, data, trainer, record, step, epoch)

        if options.evaluate:
            logs = validate(0, 0)
            log.info("%s", describe(logs))
        else:
            # A hook after each step needs that step's metrics, so the host has to wait for them.
            watch_steps = anyone(team, after_step)
            record.restart_clock()
            for share, batches in loader.load(plan.shares(team.rank, team.size)):
                step, epoch = share.step, share.epoch
                run.trace(share, step, epoch, (targets for _, targets in batches))
                rate = trainer.scale_learning_rate(schedule(step, plan))
                record.add_step(share, rate, trainer.step(share, batches))
                stop = watch_steps and _ask(run, after_step, model, step, record.flush())
                if stop or plan.ends_epoch(step):
                    logs = record.end_epoch() | validate(step, epoch)
                    log.info("epoch %d, step %d: %s", epoch, step, describe(logs))
                    if _ask(run, after_epoch, model, epoch, logs) or stop:
                        break
                    record.restart_clock()
            check_weights(team, trainer.magnitudes(), step)  # the last hook may have changed them
            if team.rank == 0:
                run.save_classes(data.classes)
                log.info("Saved %s", save_weights(model, run.folder.model))
        run.finish(**logs, samples_per_second=record.samples_per_second)
        team.close()


def _ask(run: Run, hook: Hook | None, model: nn.Module, number: int, logs: Logs) -> bool:
    return anyone(run.team, hook and hook(model, number, logs))


def _validate(
    run: Run, plan: Plan, data: Data, trainer: Trainer, record: Metrics, step: int, epoch: int
) -> Logs:
    team = run.team
    trainer.share_batch_statistics()
    check_weights(team, trainer.magnitudes(), step)
    if data.validation is None or not data.validation_samples:
        return {}
    shares = plan.validation_shares(data.validation_samples, team.rank, team.size)
    rows, scored = [], 0
    record.restart_clock()
    with trainer.scoring():
        for share, batches in Loader(data.validation, run, trainer.device).load(shares):
            run.trace(share, step, epoch, (targets for _, targets in batches))
            rows += [trainer.score(batch) for batch in batches]
            scored += len(share.ids)
    return record.add_validation(step, epoch, rows, scored)
