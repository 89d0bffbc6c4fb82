"""The whole of `mlx-spec train`: a plan, then replies and steps a lot at a time, then the files and their scores."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from rich.progress import Progress

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.vocabulary import read_vocabulary, write_vocabulary
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.generation.chat_template import prompt_tokens
from mlx_spec.generation.prompts import checked_tokens
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.drafter import add_drafter
from mlx_spec.loading.options import DrafterOptions
from mlx_spec.model import Model
from mlx_spec.progress import progress_bar
from mlx_spec.training import plan as planning
from mlx_spec.training.batches import Batcher, Corpus, feature_scales
from mlx_spec.training.dataset import BATCH_BYTES, ReplyWriter, reply_paths
from mlx_spec.training.export import export_pair
from mlx_spec.training.initialize import TrainablePair
from mlx_spec.training.model_card import TREE_SIZE, Score, write_card
from mlx_spec.training.plan import Budget, Needs, Plan, Room, Speeds
from mlx_spec.training.prompts import PromptSet, Task, reply_count, split_into_lots
from mlx_spec.training.replay import tokens_per_pass
from mlx_spec.training.run import TrainingRun
from mlx_spec.training.starting_point import first_pair
from mlx_spec.training.trainer import Trainer
from mlx_spec.zoo.machine import GB, fits_comfortably

SAVE_EVERY = 120  # seconds
SMALLEST_VOCABULARY, VOCABULARY_SHARE = 8192, 1 / 6


def train_pair(
    model: Model,
    tokenizer: Any,
    prompts: Sequence[ChatPrompt],
    run: TrainingRun,
    budget: Budget,
    bits: int | None,
    report: Callable[[str], None],
) -> list[Score]:
    """Goes on from wherever an earlier call for the same job and folder was stopped."""
    if not isinstance(model.target, TreeTarget):
        raise MlxSpecError(f"{model.name} can only decode plainly, so a drafter would not help it. Choose another.")
    lengths = [len(checked_tokens(model, prompt_tokens(tokenizer, prompt.messages))) for prompt in prompts]
    run.check()
    mx.set_cache_limit(planning.CACHE_LIMIT)
    with engine_stream(), progress_bar() as bar:
        work = _Work(model, model.target, tokenizer, PromptSet(prompts, run.job.seed), run, bar, report)
        room = work.announce(budget, max(lengths, default=0))
        with run.claimed():
            plan = work.plan(budget, room)
            return work.finish(work.train(plan), plan, bits)


class _Work:
    def __init__(
        self,
        model: Model,
        target: TreeTarget,
        tokenizer: Any,
        syllabus: PromptSet,
        run: TrainingRun,
        bar: Progress,
        report: Callable[[str], None],
    ) -> None:
        self._model, self._target, self._tokenizer, self._syllabus = model, target, tokenizer, syllabus
        self._run, self._job, self._bar, self._print = run, run.job, bar, report
        self._shape, self._loaded = TargetShape.of(target), mx.get_active_memory()
        self._pair = self._first_pair(planning.LAYERS)
        self._writer = ReplyWriter(
            model, tokenizer, self._pair.dflash.target_layer_ids, run.job.max_tokens, run.job.seed
        )
        self._held_folder, self._held = run.work / "held-out", list[Task]()

    def _report(self, line: str) -> None:
        self._bar.stop()  # or the line would land behind the bar
        self._print(line)
        self._bar.start()

    def announce(self, budget: Budget, longest_prompt: int) -> Room:
        """Say what the run needs, before anything is written."""
        self._held = self._syllabus.held_out(self._run.noted("held_for") or budget.rough_replies)
        writing = BATCH_BYTES + (longest_prompt + self._job.max_tokens) * self._writer.position_bytes
        pairs = [self._pair] if self._model.drafter else [self._first_pair(planning.DEEP_LAYERS), self._pair]
        for pair in pairs:
            needs = Needs.of(pair, self._job.max_tokens, self._loaded, writing)
            if fits_comfortably(needs.memory):
                break
        advice = "Add --weaver-only" if self._model.drafter and not self._job.weaver_only else "Use a smaller model"
        room = needs.check(budget, reply_count(self._held), self._run, advice)
        self._report(f"It needs at most {room.disk / GB:.1f} GB of disk and {needs.memory / GB:.1f} GB of memory.")
        return room._replace(may_be_deep=pair is not self._pair)

    def _first_pair(self, layers: int) -> TrainablePair:
        return first_pair(self._model, self._tokenizer, self._shape, self._job, layers)

    def plan(self, budget: Budget, room: Room) -> Plan:
        run, speeds = self._run, None
        run.note(held_for=run.noted("held_for") or budget.rough_replies)
        if budget.replies is None or budget.steps is None:
            run.note(speeds=run.noted("speeds") or asdict(self._measure()))
            speeds = Speeds(**run.noted("speeds"))
        plan = planning.make_plan(budget, speeds, room, run.noted("layers"))
        run.note(layers=plan.layers)
        if plan.layers != planning.LAYERS:
            self._pair = self._first_pair(plan.layers)
        self._report(f"{plan.steps} steps on {plan.replies} replies, with {reply_count(self._held)} more held out.")
        return plan

    def _measure(self) -> Speeds:
        """On the held-out replies. What is learnt from them here is thrown away."""
        shutil.rmtree(self._held_folder, ignore_errors=True)
        started = time.monotonic()
        held = self._gather(self._held, self._held_folder, "Writing held-out replies")
        written, trainer, seconds = time.monotonic(), self._trainer(held), []
        for _ in range(2):
            before = time.monotonic()
            trainer.train_step(held, planning.FEWEST_STEPS)
            seconds.append(time.monotonic() - before)
        return Speeds((written - started) / reply_count(self._held), min(seconds), time.monotonic() - started)

    def _gather(self, tasks: list[Task], folder: Path, description: str) -> Corpus:
        paths = reply_paths(folder, tasks)
        for stale in set(folder.glob("*")) - set(paths):
            stale.unlink()
        task = self._bar.add_task(description, total=len(paths), completed=sum(map(Path.exists, paths)))
        self._writer.write(tasks, folder, lambda: self._bar.advance(task))
        self._bar.remove_task(task)
        mx.clear_cache()
        if not (corpus := Corpus(paths, self._shape.vocab_size)).paths:
            raise MlxSpecError("The model wrote too little to train on. Give it --prompts, or raise --max-tokens.")
        return corpus

    def _trainer(self, held: Corpus) -> Trainer:
        config, trained_drafter = self._pair.dflash, self._model.trained_drafter
        frozen = (
            trained_drafter.dflash if isinstance(trained_drafter, DFlashDrafter) and self._job.weaver_only else None
        )
        scales = feature_scales(held.paths, len(config.target_layer_ids) * config.hidden_size)
        is_tuning = bool(self._model.weaver if self._job.weaver_only else self._model.drafter)
        return Trainer(self._pair, Batcher(self._target, config, scales, frozen), is_tuning, self._job.seed)

    def train(self, plan: Plan) -> Trainer:
        held = self._gather(self._held, self._held_folder, "Writing held-out replies")
        trainer, checkpoint = self._trainer(held), self._run.work / "checkpoint.safetensors"
        self._pair = self._pair._replace(parameters={})  # or they would be held twice
        if checkpoint.exists():
            trainer.restore(checkpoint)
            self._report(f"Resuming at step {trainer.step}.")
        lots, validation = split_into_lots(self._syllabus.training(plan.replies), plan.lots), ""
        task = self._bar.add_task("Training", total=plan.steps, completed=trainer.step)
        while trainer.step < plan.steps:
            lot = plan.lot_at(trainer.step)
            corpus = self._gather(lots[lot], self._run.work / "replies", f"Writing replies, lot {lot + 1}/{plan.lots}")
            saved_at = time.monotonic()
            while plan.lot_at(trainer.step) == lot:
                loss = trainer.train_step(corpus, plan.steps)
                if plan.lot_at(trainer.step) != lot or time.monotonic() - saved_at > SAVE_EVERY:
                    trainer.save(checkpoint)
                    saved_at, validation = (
                        time.monotonic(),
                        f", held-out chain {trainer.validate(held, plan.steps):.2f}",
                    )
                    self._report(f"Step {trainer.step}/{plan.steps}: loss {loss:.2f}{validation}")
                self._bar.update(task, advance=1, description=f"Training: loss {loss:.2f}{validation}")
        self._bar.remove_task(task)
        return trainer

    def finish(self, trainer: Trainer, plan: Plan, bits: int | None) -> list[Score]:
        model, out, precise = self._model, self._run.out, self._target.backend.precise
        export_pair(out, trainer.pair, bits)
        earlier = read_vocabulary([model.weaver_path, model.drafter_path], self._shape.vocab_size)
        if tokens := _commonest(trainer.counts, earlier):
            write_vocabulary(out, tokens)
        choice = DrafterOptions(str(model.drafter_path if self._job.weaver_only else out), str(out), False, precise)
        trained, scores = add_drafter(replace(model, trained_drafter=None), self._tokenizer, [], choice), []
        for name, is_given in self._bar.track((("yours", True), ("the model's own", False)), description="Scoring"):
            paths = reply_paths(self._held_folder, [task for task in self._held if bool(task.messages) == is_given])
            before, after = (tokens_per_pass(m, paths, TREE_SIZE) for m in (model, trained))
            if after:
                scores.append(Score(name, before or 1.0, after))
        write_card(out, model, self._job, plan, trainer.pair, scores)
        return scores


def _commonest(counts: np.ndarray, earlier: list[int]) -> list[int]:
    """The draft vocabulary, or none if it would be the whole. Of tokens never seen, low ids tend to be commoner."""
    size, shares = max(SMALLEST_VOCABULARY, int(VOCABULARY_SHARE * len(counts))), counts / counts.sum()
    shares[earlier] += 0.05 / (10 + np.arange(len(earlier)))  # by Zipf's law, about half of the mass again
    shares += 0.005 / (100 + np.arange(len(counts)))
    return np.argsort(-shares, kind="stable")[:size].tolist() if size < len(counts) else []
