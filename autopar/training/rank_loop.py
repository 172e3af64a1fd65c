"""Each rank's loop: resume, step, validate, save, and stop together."""

import math
import signal
import time
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from autopar.codegen.modeling import Modeling
from autopar.config.job import Job
from autopar.cost.estimate import Estimate
from autopar.data import Batches
from autopar.errors import AutoparError
from autopar.hardware.figures import GIB
from autopar.launch.local_rank import abort
from autopar.launch.threads import use_threads_for_offload
from autopar.launch.time_limit import TimeLimit, read_time_limit, requeue_job
from autopar.launch.watchdog import Watchdog, collective_timeout_s
from autopar.parallel.apply import parallelize
from autopar.parallel.mesh import Mesh
from autopar.parallel.model import internals_of
from autopar.plan.padding import Padding
from autopar.training.checkpoints import Checkpoint, Checkpoints
from autopar.training.feedback import Feedback, StepRecord, say, warn
from autopar.training.identity import Identity
from autopar.training.manifest import Manifest
from autopar.training.memory import PeakMemory
from autopar.training.output import CHECKPOINTS, FINAL, check_steps, claimed, is_finished, output_folder
from autopar.training.room import check_cpu_limit, check_free_memory, naming_shortages, why_not_as_priced
from autopar.training.state import TrainingState, restored_names
from autopar.training.stopping import CtrlCError, stop_signals
from autopar.training.timing import Recorder, Timing
from autopar.weights.fill import left_unfilled
from autopar.weights.ranks import by_first_rank, own_rank


@dataclass(frozen=True, kw_only=True)
class Prepared:
    job: Job  # It states steps, even where the user's states epochs.
    duration_key: str  # The one of those two keys that the user's job has.
    world_size: int
    modeling: Modeling | None
    batches: Batches
    validation: Batches | None
    identity: Identity
    predicted: Estimate
    weights: Path | None  # the pretrained ones
    checks_memory: bool


def train_rank(
    run: Prepared, requeues: bool = False, recorder: Recorder | None = None
) -> AutoparError | None:
    """Trains on this rank. Returns the reason if the run stopped before its end, and else None."""
    # The figures of code that was edited by hand are not the plan's.
    is_recording = own_rank() == 0 and not (run.modeling and run.modeling.is_edited)
    timing = Timing(run.job, recorder if is_recording else None)
    stop = _train(run, requeues, timing)
    timing.finish()
    return stop


def _train(run: Prepared, requeues: bool, timing: Timing) -> AutoparError | None:
    training, folder = run.job.training, output_folder(run.job)
    watchdog = Watchdog(training.timeout_s, abort)
    with watchdog.watching(), naming_shortages(run.predicted, watchdog), claimed(folder):
        checkpoints, final = Checkpoints(folder / CHECKPOINTS, training.checkpoints_kept), folder / FINAL
        duration = training.steps, run.duration_key
        if by_first_rank(lambda: is_finished(final, run.identity, *duration, bool(checkpoints.steps))):
            say(f"This run has finished its {training.steps} steps; raise {run.duration_key} to continue it")
            return None
        limit = by_first_rank(read_time_limit) if requeues else TimeLimit()
        checkpoint = checkpoints.newest(run.identity)
        if run.checks_memory:
            check_free_memory(run.predicted)
        if run.job.search.study and (reason := why_not_as_priced(run.predicted)):
            timing.withhold(reason)
        state, start = _start(run, checkpoint), checkpoint.manifest.step if checkpoint else 0
        with stop_signals(folder) as signals:
            with closing(Feedback(folder, training, run.predicted, start)) as feedback:
                loop = _Loop(run, state, checkpoints, feedback, timing, watchdog, start, limit)
                if stop := loop.run(signals):
                    return stop
            checkpoints.prune()
            watchdog.expect("saving the trained model", is_slow=True)
            by_first_rank(lambda: Manifest.remove(final))  # it must not outlive the weights that it describes
            state.model.save_pretrained(
                final,
                progress=partial(watchdog.expect, is_slow=True),
                stop_ids=run.batches.stop_ids,
                chat_template=run.batches.chat_template,
            )
            by_first_rank(lambda: Manifest(training.steps, run.identity).write(final))
    return None


def _start(run: Prepared, checkpoint: Checkpoint | None) -> TrainingState:
    job = run.job
    if checkpoint:
        check_steps(job.training.steps, run.duration_key, checkpoint.manifest.step, checkpoint.folder)
        if changes := run.identity.changes_since(checkpoint.manifest.identity):
            warn(f"the run goes on with other settings: {changes}")
        say(f"Resuming after step {checkpoint.manifest.step}, from {checkpoint.folder}")
    with left_unfilled(restored_names(checkpoint)):
        model = run.modeling.build(job) if run.modeling else parallelize(job)
    _outlast_watchdog(internals_of(model).mesh, job.training.timeout_s)
    if internals_of(model).blueprint.plan.offload:
        use_threads_for_offload()
    state = TrainingState(job, model, is_pretrained=run.weights is not None)
    if checkpoint:
        state.restore(checkpoint)
    return state


def _outlast_watchdog(mesh: Mesh, timeout_s: float) -> None:
    """Lengthens the mesh's timeouts, so that the watchdog, which names the culprit, fires first."""
    meshes = (mesh.named, mesh.states, mesh.expert_states)
    for group in filter(
        None, [mesh.ep.group, *(group for each in meshes for group in each.get_all_groups())]
    ):
        group.set_timeout(timedelta(seconds=collective_timeout_s(timeout_s)))


@dataclass
class _Loop:
    prepared: Prepared
    state: TrainingState
    checkpoints: Checkpoints
    feedback: Feedback
    timing: Timing
    watchdog: Watchdog
    start: int
    limit: TimeLimit
    longest_save_s: float = 0.0

    def run(self, signals: list[int]) -> AutoparError | None:
        training, memory = self.prepared.job.training, PeakMemory(internals_of(self.state.model).mesh.device)
        for step in range(self.start + 1, training.steps + 1):
            record = self._step(step, memory)
            check_cpu_limit(self.prepared.job, self.prepared.predicted, record.peak_memory_gib, step)
            self.timing.add(record)
            may_overflow = (record.loss_scale or 1) > 1
            if not math.isfinite(record.loss) or not (math.isfinite(record.grad_norm) or may_overflow):
                self.feedback.record(record)
                figures = f"loss {record.loss:g}, gradient norm {record.grad_norm:g}"
                return self._diverged(step, f"the loss or its gradient is not finite ({figures})")
            self.checkpoints.prune()  # only now is the newest known to give a finite loss
            is_late = self.limit.is_near(record.step_time_s + record.data_time_s, self.longest_save_s)
            number, is_out_of_time = self.state.largest(max(signals, default=0), is_late)
            is_cut_short = bool(number or is_out_of_time) and step < training.steps
            if self._is_due(step, training.validate_every) and not is_cut_short:
                record = replace(record, validation_loss=self._validate())
            self.feedback.record(record)
            if is_cut_short or self._is_due(step, training.checkpoint_every):
                self.watchdog.expect(f"the checkpoint of step {step}", is_slow=True)
                if not self.state.is_finite():
                    return self._diverged(step, "the update left weights that are not finite")
                self._save(step)
            if number and is_cut_short:
                kind = CtrlCError if number == signal.SIGINT else AutoparError
                cause = "Ctrl-C" if kind is CtrlCError else signal.Signals(int(number)).name
                return kind(f"{self._stop(step, cause)}; the same command resumes")
            # Even after the last step, as the time that is left may not suffice to write the trained model.
            if is_out_of_time and not number:
                return self._requeue(step)
        return None

    def _save(self, step: int) -> None:
        started = time.perf_counter()
        by_first_rank(self.feedback.flush)
        self.checkpoints.save(
            Manifest(step, self.prepared.identity, self.state.scalars()), self.state.shards()
        )
        self.longest_save_s = max(self.longest_save_s, time.perf_counter() - started)
        say(f"Saved {self.checkpoints.path(step)}")

    def _stop(self, step: int, cause: str) -> str:
        self.checkpoints.prune()
        return (
            f"stopped by {cause} after step {step} of {self.prepared.job.training.steps}, "
            f"which is saved in {self.checkpoints.path(step)}"
        )

    def _requeue(self, step: int) -> AutoparError:
        """Requeues the Slurm job. It follows the save of a new step, so no job requeues without progress."""
        stopped = self._stop(step, "the time limit")
        say(f"Requeueing the job, to go on after step {step}")
        try:
            by_first_rank(requeue_job)
        except AutoparError as error:
            return AutoparError(f"{stopped}, but {error}; submit the job again to resume")
        return AutoparError(f"{stopped}; the job is requeued, and goes on by itself")

    def _may_compile(self, is_first: bool) -> bool:
        """With real data, a new length on any rank may be compiled at any step."""
        compiles = internals_of(self.state.model).blueprint.plan.compile
        return bool(compiles) and (is_first or self.prepared.batches.sequences is not None)

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.prepared.job.training.steps or (every > 0 and step % every == 0)

    def _step(self, step: int, memory: PeakMemory) -> StepRecord:
        state, model = self.state, self.state.model
        is_slowed, scale = step - self.start <= PeakMemory.COUNTED_STEPS, state.scaler.scale
        mesh = internals_of(model).mesh
        self.watchdog.expect(f"step {step}", is_slow=self._may_compile(is_slowed))
        started = time.perf_counter()
        batch = self.prepared.batches.at(step - 1, model.dp_rank, model.dp_size)
        data_s = time.perf_counter() - started
        lengths = batch["attention_mask"].sum(1)
        longest_row = int(state.largest(int(lengths.max()))[0])
        padded = Padding.of(self.prepared.job).length(longest_row)
        is_slowed |= memory.counts(padded)
        with memory.step(padded):
            loss, norm = state.take_step(step - 1, batch)
        peak_bytes, data_s = state.largest(memory.bytes, data_s)  # which also waits for the device
        return StepRecord(
            step=step,
            tokens=int(mesh.dp.all_reduce_no_grad(lengths.sum().to(mesh.device))),
            longest_row=longest_row,
            loss=loss,
            grad_norm=norm,
            step_time_s=max(time.perf_counter() - started - data_s, 1e-9),
            peak_memory_gib=peak_bytes / GIB,
            data_time_s=data_s,
            lr=state.optimizer.rate(step - 1),
            slowed=is_slowed,
            loss_scale=scale if state.scales_loss else None,
        )

    def _validate(self) -> float | None:
        """Returns the mean loss over all tokens of the validation batches, or None without any."""
        batches, model = self.prepared.validation, self.state.model
        if batches is None:
            return None
        total, tokens = 0.0, 0
        for index in range(min(len(batches), self.prepared.job.training.validation_steps or len(batches))):
            self.watchdog.expect("validation", is_slow=self._may_compile(index == 0))
            batch = batches.at(index, model.dp_rank, model.dp_size)
            count = int(internals_of(model).splitter.split(batch).targets)
            total, tokens = total + model.evaluate(batch) * count, tokens + count
        return total / tokens if tokens else math.nan

    def _diverged(self, step: int, fault: str) -> AutoparError:
        steps = self.checkpoints.steps
        kept = self.checkpoints.way_back() if steps else "There is no checkpoint yet"
        if len(steps) > 1 and steps[-1] == step - 1:
            kept += f" (its weights gave this step; remove it to go back to step {steps[-2]})"
        return AutoparError(
            f"at step {step} {fault}, so the run stops. {kept}; "
            "lower optimizer.lr, or look at that step's data, and run the same command"
        )
