"""The training loop."""

import contextlib
import os
import sys
import time
from typing import Any

import jax
import optax
from tqdm import tqdm

from based_jax.config.schema import Config
from based_jax.data import tokenizers
from based_jax.data.batches import HeldOut, Sequences, training_batches, training_rows
from based_jax.data.sources import open_source
from based_jax.evaluation.perplexity import perplexity
from based_jax.mesh import BatchLayout, make_mesh
from based_jax.training.checkpoints import Arrays, Checkpoints
from based_jax.training.metrics import MetricsLog
from based_jax.training.run_folder import RunFolder
from based_jax.training.schedule import Schedule
from based_jax.training.step import Trainer, TrainState
from pallas_kernels.errors import UserError


def train(config: Config, workdir: str | os.PathLike) -> dict[str, Any]:
    """Trains to `config.train.steps`, from the newest checkpoint in `workdir` if there is one.

    Returns the last row of metrics, with the paths of the run and its plot.
    """
    settings, run = config.train, RunFolder(workdir)
    mesh = make_mesh(config.mesh)
    trainer = Trainer(config, mesh)
    tokenizer = tokenizers.open_tokenizer(config.data.tokenizer)
    vocab_size = config.model.vocab_size
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"the tokenizer has token ids up to {tokenizer.vocab_size - 1}, outside the model's "
            f"vocabulary of {vocab_size}; raise model.vocab_size"
        )
    source = open_source(config.data.train, tokenizer, held_out=False)
    stream = training_rows(source, config.data, vocab_size)
    held_out = None
    if config.data.eval or not config.data.train:
        eval_source = open_source(config.data.eval, tokenizer, held_out=True)
        sequences = Sequences(eval_source, config.data, vocab_size)
        held_out = HeldOut(sequences, tokenizer.eos_id, settings.eval_tokens)
    fingerprints = {"tokenizer": tokenizers.fingerprint(tokenizer), "data": source.fingerprint}
    run.check_continues(config, fingerprints)
    run.path.mkdir(parents=True, exist_ok=True)
    run.record(config, tokenizer, fingerprints)

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(mesh))
        checkpoints = Checkpoints(run.checkpoints, settings.keep_checkpoints)
        stack.callback(checkpoints.close)
        start, state, schedule = _resume(trainer, checkpoints)
        log = stack.enter_context(contextlib.closing(MetricsLog(run.path, start)))
        layout = BatchLayout(mesh, settings.batch_size, config.data.length)
        steps = range(start, settings.steps)
        batches = training_batches(stream, steps, settings.batch_size, layout.rows)
        bar = stack.enter_context(tqdm(total=settings.steps, initial=start, mininterval=1))
        clock, clocked = time.perf_counter(), start
        for step, batch in enumerate(batches, start + 1):
            rate = schedule.rate(step - 1)
            state, results = trainer.step(state, layout.place(batch), rate)
            last = step == settings.steps
            evaluate = held_out and (last or step % (settings.eval_every or settings.steps) == 0)
            save = last or step % settings.checkpoint_every == 0
            if step % settings.log_every == 0 or step == 1 or evaluate or last:
                row = {"step": step, **{key: x.item() for key, x in results.items()}}
                tokens = settings.batch_size * config.data.length
                speed = (step - clocked) * tokens / (time.perf_counter() - clock)
                row |= {"learning_rate": rate, "tokens": step * tokens, "tokens_per_second": speed}
                if evaluate and held_out:
                    model = trainer.blueprint.build(state.weights)
                    rows = settings.batch_size // settings.microbatches
                    scores = perplexity(model, held_out, mesh, rows)
                    row |= {f"eval_{key}": value for key, value in scores.items()}
                log.write(row)
                bar.set_postfix_str(f"loss {row['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
                bar.update(step - bar.n)
                clock, clocked = time.perf_counter(), step
            if save:
                log.publish()
                checkpoints.save(step, _to_arrays(state), {"schedule": schedule._asdict()})
        log.plot()
    return {**log.rows[-1], "workdir": str(run.path), "plot": str(log.plot_path)}


def _resume(trainer: Trainer, checkpoints: Checkpoints) -> tuple[int, TrainState, Schedule]:
    config = trainer.config
    restored = checkpoints.restore_newest(_to_arrays(trainer.abstract_state()))
    if restored is None:
        return 0, trainer.initial_state(), Schedule.of(config.optimizer, config.train.steps)
    step, arrays, notes = restored
    print(f"Resuming from step {step}.", file=sys.stderr)
    schedule = Schedule(**notes["schedule"]).ending_at(config.train.steps, step)
    adam = optax.ScaleByAdamState(arrays["counters"]["adam"], arrays["mean"], arrays["variance"])
    return step, TrainState(arrays["weights"], adam, arrays["counters"]["failures"]), schedule


def _to_arrays(state: TrainState) -> Arrays:
    counters = {"adam": state.adam.count, "failures": state.failures}
    return {
        "weights": state.weights,
        "mean": state.adam.mu,
        "variance": state.adam.nu,
        "counters": counters,
    }
