"""Runs `mlx-spec train` from start to end.

1. Check that the run fits in memory and on disk (`requirements.py`), and decide its size (`plan.py`).
2. For each shard of the tasks (`prompts.py`), have the target write the replies (`dataset.py`), and train on them
   (`trainer.py`).
3. Write the pair (`export.py`), score it on held-out replies (`replay.py`), and write its README (`model_card.py`).
"""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper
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
from mlx_spec.training.batches import Batcher, Corpus, aux_hidden_scales
from mlx_spec.training.dataset import BATCH_BYTES, ReplyWriter, reply_paths
from mlx_spec.training.export import export_pair
from mlx_spec.training.model_card import TREE_SIZE, Score, write_model_card
from mlx_spec.training.parameters import TrainablePair
from mlx_spec.training.plan import DEEP_LAYERS, DEFAULT_LAYERS, MIN_STEPS, Budget, Capacity, Plan, Speeds, make_plan
from mlx_spec.training.prompts import PromptSet, Task, reply_count, split_into_shards
from mlx_spec.training.replay import tokens_per_pass
from mlx_spec.training.requirements import MLX_CACHE_LIMIT, Requirements
from mlx_spec.training.run import RunNote, TrainingRun
from mlx_spec.training.starting_point import first_pair
from mlx_spec.training.trainer import Trainer
from mlx_spec.zoo.machine import GB, fits_comfortably

SECONDS_BETWEEN_CHECKPOINTS = 120
TIMED_STEPS = 2  # The faster of them counts, since the first has one-time costs.
MIN_DRAFT_VOCABULARY = 8192  # tokens
DRAFT_VOCABULARY_SHARE = 1 / 6  # of the target's vocabulary


def train_pair(
    model: Model,
    tokenizer: TokenizerWrapper,
    prompts: Sequence[ChatPrompt],
    run: TrainingRun,
    budget: Budget,
    bits: int | None,
    report: Callable[[str], None],
) -> list[Score]:
    """Train a pair, and write it to the run's folder. If that holds a run that was stopped, resume it.

    Args:
        model: The target. If it has a DFlash or a Weaver, training starts from them.
        tokenizer: Its tokenizer.
        prompts: The user's prompts, if there are any.
        run: The folder and the job.
        budget: The time and disk space that the run may use.
        bits: The width to quantize the result to, or None for bfloat16.
        report: Called with each line of progress to show.

    Returns:
        The tokens per pass before and after training, on the user's held-out prompts and on the target's own.
    """
    if not isinstance(model.target, TreeTarget):
        raise MlxSpecError(
            f"{model.name} supports only plain decoding, so a drafter would not help it. Choose another --model."
        )
    prompt_lengths = [len(checked_tokens(model, prompt_tokens(tokenizer, prompt.messages))) for prompt in prompts]
    run.check()  # This also reads the notes of a run that is resumed.
    # This holds the engine's lock for the whole run, which is an exception to the rule in `kernels/stream.py` (one
    # round at most). Any other thread that generates waits until the run ends. `mlx-spec train` has no such thread.
    with engine_stream(), _mlx_cache_limit(MLX_CACHE_LIMIT), progress_bar() as bar:
        shape = TargetShape.of(model.target)
        loaded_bytes = mx.get_active_memory()  # This is read before training has allocated anything.
        # The run is checked and timed with this pair, since the plan has yet to choose the number of layers.
        pair = first_pair(model, tokenizer, shape, run.job, DEFAULT_LAYERS)
        writer = ReplyWriter(model, tokenizer, pair.dflash.target_layer_ids, run.job.max_tokens, run.job.seed)
        prompt_set = PromptSet(prompts, run.job.seed)
        pipeline = _Pipeline(model, model.target, tokenizer, writer, prompt_set, run, budget, bar, report)
        capacity = pipeline.check_requirements(pair, loaded_bytes, longest_prompt=max(prompt_lengths, default=0))
        with run.locked():
            plan = pipeline.plan(pair, capacity)
            if plan.layers != DEFAULT_LAYERS:
                pair = first_pair(model, tokenizer, shape, run.job, plan.layers)
            held_out = pipeline.held_out_corpus()
            trainer = pipeline.new_trainer(pair, held_out)
            del pair  # Otherwise the initial parameters would stay in memory beside the trainer's.
            pipeline.train(trainer, plan, held_out)
            return pipeline.finish(trainer, plan, bits)


@contextmanager
def _mlx_cache_limit(limit: int) -> Iterator[None]:
    """Limit MLX's cache of freed buffers within the block. The limit applies to the whole process."""
    previous_limit = mx.set_cache_limit(limit)
    try:
        yield
    finally:
        mx.set_cache_limit(previous_limit)


class _Pipeline:
    """The stages of a run, and what they share. No attribute is reassigned: `train_pair` passes each result on."""

    def __init__(
        self,
        model: Model,
        target: TreeTarget,
        tokenizer: TokenizerWrapper,
        writer: ReplyWriter,
        prompt_set: PromptSet,
        run: TrainingRun,
        budget: Budget,
        bar: Progress,
        report: Callable[[str], None],
    ) -> None:
        self._model = model
        self._target = target
        self._tokenizer = tokenizer
        self._writer = writer
        self._prompt_set = prompt_set
        self._run = run
        self._job = run.job
        self._budget = budget
        self._bar = bar
        self._print = report
        self._shape = TargetShape.of(target)
        # A resumed run keeps its held-out tasks, even if its budget has changed.
        self._nominal_replies = run.get_note(RunNote.NOMINAL_REPLIES) or budget.nominal_replies
        self._held_out_tasks = prompt_set.held_out(self._nominal_replies)
        self._held_out_folder = run.work / "held-out"

    def _report(self, line: str) -> None:
        self._bar.stop()  # Otherwise the line would be printed after the bar, on the same row.
        self._print(line)
        self._bar.start()

    def check_requirements(self, pair: TrainablePair, loaded_bytes: int, longest_prompt: int) -> Capacity:
        """Report what the run needs, or raise an error if it does not fit. Nothing is written yet.

        Args:
            pair: The initial pair, with `DEFAULT_LAYERS` if its DFlash is new.
            loaded_bytes: The memory that the loaded models take.
            longest_prompt: The number of tokens in the longest of the user's prompts.
        """
        max_tokens = self._job.max_tokens
        # The last request to join a batch may take it over `BATCH_BYTES`.
        writing_bytes = BATCH_BYTES + (longest_prompt + max_tokens) * self._writer.position_bytes
        requirements = Requirements.of(pair, max_tokens, loaded_bytes, writing_bytes)
        fits_deep_drafter = False
        if not self._model.drafter:
            deep_pair = first_pair(self._model, self._tokenizer, self._shape, self._job, DEEP_LAYERS)
            deep = Requirements.of(deep_pair, max_tokens, loaded_bytes, writing_bytes)
            fits_deep_drafter = fits_comfortably(deep.memory)
            if fits_deep_drafter:
                requirements = deep  # The plan may choose the deeper drafter.

        tunes_dflash = self._model.drafter and not self._job.weaver_only
        requirements.check_memory(advice="Add --weaver-only." if tunes_dflash else "Use a smaller model.")
        capacity = requirements.check_disk(self._budget, reply_count(self._held_out_tasks), self._run)
        disk_gigabytes = math.ceil(10 * capacity.disk_bytes / GB) / 10  # It is rounded up, so that it is never 0.0.
        self._report(
            f"This run needs at most {requirements.memory / GB:.1f} GB of memory. "
            f"Its disk use is capped at {disk_gigabytes:.1f} GB, and may be far less."
        )
        return capacity._replace(fits_deep_drafter=fits_deep_drafter)

    def plan(self, pair: TrainablePair, capacity: Capacity) -> Plan:
        """Decide the size of the run, and save what a resumed run needs to decide the same. `pair` is only timed."""
        run = self._run
        run.save_note(RunNote.NOMINAL_REPLIES, self._nominal_replies)
        speeds = None
        if self._budget.replies is None or self._budget.steps is None:
            if not run.get_note(RunNote.SPEEDS):
                run.save_note(RunNote.SPEEDS, asdict(self._measure_speeds(pair)))
            speeds = Speeds(**run.get_note(RunNote.SPEEDS))
        plan = make_plan(self._budget, speeds, capacity, run.get_note(RunNote.LAYERS))
        run.save_note(RunNote.LAYERS, plan.layers)
        held_out_replies = reply_count(self._held_out_tasks)
        self._report(f"{plan.steps} steps on {plan.replies} replies, with {held_out_replies} more held out.")
        return plan

    def _measure_speeds(self, pair: TrainablePair) -> Speeds:
        """Time the writing of the held-out replies, and a few steps on them. What those steps learn is discarded."""
        shutil.rmtree(self._held_out_folder, ignore_errors=True)
        started = time.monotonic()
        held_out = self.held_out_corpus()
        writing_seconds = time.monotonic() - started
        trainer = self.new_trainer(pair, held_out)
        step_seconds = []
        for _ in range(TIMED_STEPS):
            step_started = time.monotonic()
            trainer.train_step(held_out, MIN_STEPS)
            step_seconds.append(time.monotonic() - step_started)
        return Speeds(
            reply=writing_seconds / reply_count(self._held_out_tasks),
            step=min(step_seconds),
            spent=time.monotonic() - started,
        )

    def held_out_corpus(self) -> Corpus:
        """Return the held-out replies, after writing those that are missing."""
        return self._write_corpus(self._held_out_tasks, self._held_out_folder, "Writing held-out replies")

    def _write_corpus(self, tasks: list[Task], folder: Path, description: str) -> Corpus:
        """Make `folder` hold exactly the replies to `tasks`: delete all others, and write those that are missing."""
        paths = reply_paths(folder, tasks)
        for stale in set(folder.glob("*")) - set(paths):
            stale.unlink()
        existing = [path for path in paths if path.exists()]
        progress = self._bar.add_task(description, total=len(paths), completed=len(existing))
        self._writer.write(tasks, folder, on_reply=lambda: self._bar.advance(progress))
        self._bar.remove_task(progress)
        mx.clear_cache()
        corpus = Corpus(paths, self._shape.vocab_size)
        if not corpus.paths:
            raise MlxSpecError("The model wrote too little to train on. Give it --prompts, or raise --max-tokens.")
        return corpus

    def new_trainer(self, pair: TrainablePair, held_out: Corpus) -> Trainer:
        """Return a trainer at step 0. The scales of the auxiliary hidden states are measured on `held_out`."""
        config = pair.dflash
        drafter = self._model.trained_drafter
        frozen_dflash = None
        if self._job.weaver_only and isinstance(drafter, DFlashDrafter):
            frozen_dflash = drafter.dflash
        scales = aux_hidden_scales(held_out.paths, channels=len(config.target_layer_ids) * config.hidden_size)
        batcher = Batcher(self._target, config, scales, frozen_dflash)
        starts_from = self._model.weaver if self._job.weaver_only else self._model.drafter
        return Trainer(pair, batcher, is_tuning=bool(starts_from), seed=self._job.seed)

    def train(self, trainer: Trainer, plan: Plan, held_out: Corpus) -> None:
        """Run the steps that remain, one shard at a time. A checkpoint is saved regularly, and after each shard."""
        checkpoint = self._run.work / "checkpoint.safetensors"
        if checkpoint.exists():
            trainer.restore(checkpoint)
            self._report(f"Resuming at step {trainer.step}.")
        shards = split_into_shards(self._prompt_set.training(plan.replies), plan.shards)
        progress = self._bar.add_task("Training", total=plan.steps, completed=trainer.step)
        validation = ""
        while trainer.step < plan.steps:
            shard = plan.shard_at(trainer.step)
            shard_end = plan.shard_end(shard)
            description = f"Writing replies, shard {shard + 1}/{plan.shards}"
            corpus = self._write_corpus(shards[shard], self._run.work / "replies", description)
            saved_at = time.monotonic()
            while trainer.step < shard_end:
                loss = trainer.train_step(corpus, plan.steps)
                if trainer.step == shard_end or time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                    trainer.save(checkpoint)
                    saved_at = time.monotonic()
                    validation = f", about {trainer.validate(held_out, plan.steps):.2f} tokens per pass"
                    self._report(f"Step {trainer.step}/{plan.steps}: loss {loss:.2f}{validation} on held-out replies")
                self._bar.update(progress, advance=1, description=f"Training: loss {loss:.2f}{validation}")
        self._bar.remove_task(progress)

    def finish(self, trainer: Trainer, plan: Plan, bits: int | None) -> list[Score]:
        """Write the pair, its draft vocabulary and its model card, and return its scores."""
        model = self._model
        out = self._run.out
        export_pair(out, trainer.pair, bits)
        earlier_vocabulary = read_vocabulary([model.weaver_path, model.drafter_path], self._shape.vocab_size)
        vocabulary = _choose_draft_vocabulary(trainer.token_mass, earlier_vocabulary)
        if vocabulary:
            write_vocabulary(out, vocabulary)
        scores = self._score(self._load_result())
        write_model_card(out, model, self._job, plan, trainer.pair, scores)
        return scores

    def _load_result(self) -> Model:
        """Return the target with the pair that was just written, loaded as a user would load it."""
        out = self._run.out
        drafter = self._model.drafter_path if self._job.weaver_only else out
        precise = self._target.backend.precise
        options = DrafterOptions(drafter=str(drafter), weaver=str(out), lookup=False, precise=precise)
        return add_drafter(replace(self._model, trained_drafter=None), self._tokenizer, cards=[], options=options)

    def _score(self, trained: Model) -> list[Score]:
        groups = {
            "yours": [task for task in self._held_out_tasks if task.messages],
            "the model's own": [task for task in self._held_out_tasks if not task.messages],
        }
        scores = []
        for name in self._bar.track(list(groups), description="Scoring"):
            paths = reply_paths(self._held_out_folder, groups[name])
            before = tokens_per_pass(self._model, paths, TREE_SIZE)
            if before is None:
                before = 1.0  # Without a drafter, each pass gives one token.
            after = tokens_per_pass(trained, paths, TREE_SIZE)
            if after is not None:
                scores.append(Score(name, before, after))
        return scores


def _choose_draft_vocabulary(token_mass: np.ndarray, earlier_vocabulary: list[int]) -> list[int]:
    """Return the most common tokens in order, or an empty list if the draft vocabulary would be the whole vocabulary.

    Args:
        token_mass: `[vocabulary]`, how common each token was in this run's replies.
        earlier_vocabulary: The draft vocabulary of the pair that the run started from, the most common token first.
    """
    vocab_size = len(token_mass)
    size = max(MIN_DRAFT_VOCABULARY, int(DRAFT_VOCABULARY_SHARE * vocab_size))
    if size >= vocab_size:
        return []
    shares = token_mass / token_mass.sum()
    # Only the order of the earlier vocabulary is known. Zipf's law turns it into shares, which add about half as much
    # mass again.
    shares[earlier_vocabulary] += 0.05 / (10 + np.arange(len(earlier_vocabulary)))
    # Among the tokens that were never seen, those with low ids tend to be more common.
    shares += 0.005 / (100 + np.arange(vocab_size))
    return np.argsort(-shares, kind="stable")[:size].tolist()
