import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import MlxSpecError, draft, load, stream_generate
from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.generation.chat_template import prompt_tokens, user_turn
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.training import pipeline, plan, requirements, trainer
from mlx_spec.training.batches import Batcher, Corpus
from mlx_spec.training.dataset import ReplyWriter, StoredReply, reply_paths
from mlx_spec.training.export import export_pair
from mlx_spec.training.loss import pair_logits
from mlx_spec.training.network import Network
from mlx_spec.training.plan import Budget
from mlx_spec.training.prompts import PromptSet, Task
from mlx_spec.training.replay import tokens_per_pass
from mlx_spec.training.run import TrainingJob, TrainingRun
from mlx_spec.training.starting_point import first_pair
from tests.support.models import FIXTURES, HYBRID, assert_close, assert_same_bits
from tests.support.trees import alone

PROMPTS = [ChatPrompt(user_turn(text), "any") for text in ("one", "two", "three", "four", "five")]
JOB = TrainingJob("tiny", max_tokens=24)
TRAINING_MESSAGES = [task.messages for task in PromptSet(PROMPTS, 0).training(4)]


def train(loaded, out, steps, bits=None, job=JOB, report=lambda _: None, replies=4, **limits):
    model, tokenizer = loaded
    budget = Budget(replies=replies, steps=steps, **limits)
    pipeline.train_pair(model, tokenizer, PROMPTS, TrainingRun(out, job), budget, bits, report)
    return out


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("pair"), 30, bits=4)


def acceptance(loaded, **options):
    """Return the tokens per pass on the prompts that were trained on."""
    model, tokenizer = loaded
    tokens = 0
    passes = 0
    for messages in TRAINING_MESSAGES:
        prompt = prompt_tokens(tokenizer, messages)
        plain = list(stream_generate(model, tokenizer, prompt, 24, tree_size=1, **options))
        drafted = list(stream_generate(model, tokenizer, prompt, 24, tree_size=8, **options))
        assert [r.token for r in plain] == [r.token for r in drafted]
        tokens += len(drafted) - 1
        passes += drafted[-1].stats.passes
    return tokens / passes


def test_a_tiny_run_learns_its_replies(tiny, llama, trained, tmp_path):
    learned = load(tiny(), drafter=trained, lookup=False)
    untrained = load(tiny(), drafter=train(llama, tmp_path, 1), lookup=False)
    assert acceptance(learned) > 2 * acceptance(untrained)
    assert acceptance(learned, temperature=0.05, seed=1) > 1.2
    replayed = tokens_per_pass(learned[0], (trained / "training/replies").iterdir(), 8)
    assert replayed == pytest.approx(acceptance(learned), rel=0.1)
    model_card = (trained / "README.md").read_text()
    assert "| yours | 1.00 |" in model_card
    assert str(tiny().parent) not in model_card
    # The `dflash` package loads every safetensors file in the folder, and needs this key.
    assert [path.name for path in trained.glob("*.safetensors")] == ["model.safetensors"]
    assert json.loads((trained / "config.json").read_text())["max_position_embeddings"] == 400


def test_tuning_starts_from_the_pair_that_it_is_given(tiny, trained, tmp_path):
    start = load(tiny(), drafter=trained, lookup=False)
    assert acceptance(load(tiny(), drafter=train(start, tmp_path, 1), lookup=False)) > 0.8 * acceptance(start)


@pytest.mark.slow
def test_a_weaver_alone_improves_a_drafter(tiny, llama, tmp_path):
    drafter = train(llama, tmp_path / "drafter", 6)
    start = load(tiny(), drafter=drafter, weaver=None, lookup=False)
    weaver = train(start, tmp_path / "weaver", 15, job=replace(JOB, weaver_only=True))
    assert not (weaver / "model.safetensors").exists()
    assert acceptance(load(tiny(), drafter=drafter, weaver=weaver, lookup=False)) > 1.15 * acceptance(start)


@pytest.mark.parametrize(
    ("drafter", "weaver_only"), [(None, False), ("dflash_legacy", False), ("uzu_bundle", False), ("dflash", True)]
)
def test_training_and_inference_give_the_same_logits(drafter, weaver_only, tmp_path):
    drafter_path = FIXTURES / drafter if drafter else None
    model, tokenizer = load(HYBRID, drafter=drafter_path, precise=True, lookup=False)
    target = model.target
    hidden_size = 128
    vocab_size = 512
    rng = np.random.default_rng(0)
    start = first_pair(model, tokenizer, TargetShape.of(target), replace(JOB, weaver_only=weaver_only), layers=2)
    # The noise fills the matrices that start at zero. Rounding to bfloat16 makes the export lossless.
    perturbed = {
        name: (value + mx.array(0.02 * rng.standard_normal(value.shape))).astype(mx.bfloat16).astype(mx.float32)
        for name, value in start.parameters.items()
    }
    config = start.dflash
    depth = config.block_size - 1

    # Run the training code on two replies, with the whole vocabulary, and keep the second reply's logits.
    tasks = [Task(text, user_turn(text)) for text in ("a", "b")]
    ReplyWriter(model, tokenizer, config.target_layer_ids, max_tokens=30, seed=0).write(tasks, tmp_path, lambda: None)
    corpus = Corpus(reply_paths(tmp_path, tasks), vocab_size)
    frozen_dflash = model.trained_drafter.dflash if weaver_only else None
    batcher = Batcher(target, config, mx.ones(hidden_size * len(config.target_layer_ids)), frozen_dflash)
    batch = batcher.batch(corpus, [0, 1], rng)
    batch = batch._replace(head=target.head.rows(mx.arange(vocab_size)), logit_bias=mx.zeros(vocab_size))
    network = Network(start._replace(parameters=perturbed), target.backend.training_ops())
    dflash_logits, weaver_logits = (x.reshape(2, -1, depth, vocab_size)[1] for x in pair_logits(network, batch))

    # Run the inference code on the exported pair, at one of that reply's anchors.
    export_pair(tmp_path, network.pair, bits=None)
    exported, _ = load(HYBRID, precise=True, drafter=drafter_path if weaver_only else tmp_path, weaver=tmp_path)
    dflash = exported.trained_drafter.dflash
    reply = StoredReply.read(corpus.paths[1])
    anchors = batch.inputs.anchors[1]
    skipped = int(reply.start - anchors.min())
    anchor = reply.start + 18
    index = int(np.flatnonzero(anchors == anchor - skipped)[0])
    states = reply.states.astype(mx.float32)
    caches = dflash.make_caches()
    dflash.extend([caches], [states[skipped:anchor, :-hidden_size]])
    hidden = dflash.block([caches], [int(reply.tokens[anchor])], [config.block_size])[0][1:]
    logits = dflash.logits(hidden)
    assert_close(logits, dflash_logits[index], 1e-3)

    pools = mx.tile(mx.arange(vocab_size), (depth, 1))
    chain = TreeLayout.chain(0, depth)
    context = mx.concatenate([states[anchor - 1 : anchor, -hidden_size:], hidden])
    score = exported.trained_drafter.weaver.scorer([context], pools, logits)
    step = ExpansionStep(mx.array(reply.tokens[anchor : anchor + depth]), chain.depths, chain.mask)
    assert_close(score(alone(step)), log_softmax(weaver_logits[index]), 1e-3)


@pytest.mark.parametrize("drafter", ["dflash_legacy", "uzu_bundle"])
def test_a_pair_that_is_read_for_tuning_and_written_again_drafts_as_before(drafter, tmp_path):
    model, tokenizer = load(HYBRID, drafter=FIXTURES / drafter, precise=True)
    export_pair(tmp_path, first_pair(model, tokenizer, TargetShape.of(model.target), JOB, layers=2), bits=None)
    again, _ = load(HYBRID, drafter=tmp_path, precise=True, weaver="auto" if model.weaver else None)
    tokens = list(range(5, 30))
    before = draft(model, tokens, 2)
    after = draft(again, tokens, 2)
    assert after.tokens == before.tokens
    assert after.logprobs == pytest.approx(before.logprobs, abs=0.15)


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_resumed_run_equals_an_uninterrupted_one_and_keeps_to_its_disk_limit(llama, tmp_path, monkeypatch):
    deep_pair = first_pair(*llama, TargetShape.of(llama[0].target), JOB, layers=plan.DEEP_LAYERS)
    needs = requirements.Requirements.of(deep_pair, JOB.max_tokens, loaded_bytes=0, writing_bytes=0)
    budget = {"replies": 20, "max_disk": (needs.disk_besides_replies + 16 * needs.disk_per_reply) / 1e9}
    whole = train(llama, tmp_path / "whole", 4, **budget)
    broken = tmp_path / "broken"
    train_step = trainer.Trainer.train_step
    steps_run = []
    shards = set()

    def interrupted_once(self, corpus, steps):
        steps_run.append(self.step)
        shards.add(frozenset(path.name for path in (broken / "training/replies").iterdir()))
        assert folder_size(broken) < budget["max_disk"] * 1e9
        if steps_run == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_step(self, corpus, steps)

    monkeypatch.setattr(pipeline, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(llama, broken, 4, **budget)
    min((broken / "training/replies").iterdir()).unlink()
    train(llama, broken, 4, **budget)
    assert steps_run == [0, 1, 2, 2, 3]
    assert len(shards) == 3
    assert sum(map(len, shards)) == len(frozenset.union(*shards)) == 20
    for file in ("model.safetensors", "weaver/weaver.safetensors"):
        expected = mx.load(str(whole / file))
        for name, array in mx.load(str(broken / file)).items():
            assert_same_bits(array, expected[name])


@pytest.mark.slow
def test_the_size_of_a_run_follows_from_its_minutes_and_is_kept(llama, tmp_path, monkeypatch):
    speeds = plan.Speeds(reply=1.0, step=1.0, spent=6.0)
    monkeypatch.setattr(pipeline._Pipeline, "_measure_speeds", lambda self, pair: speeds)
    lines = []
    train(llama, tmp_path, steps=None, report=lines.append, replies=None, minutes=0.5)
    assert lines[0].startswith("This run needs at most")
    assert "disk use is capped at" in lines[0]
    assert lines[1].startswith("12 steps on 9 replies")
    monkeypatch.setattr(pipeline._Pipeline, "_measure_speeds", None)
    train(llama, tmp_path, steps=None, report=lines.append, replies=None, minutes=0.5)
    assert lines[-2:] == [lines[1], "Resuming at step 12."]


SPEEDS = plan.Speeds(reply=0.1, step=1.0, spent=0.0)
MUCH_MEMORY = plan.Capacity(disk_bytes=0, shard_size=1000, fits_deep_drafter=True)
LITTLE_MEMORY = MUCH_MEMORY._replace(fits_deep_drafter=False)


def test_only_a_long_run_with_enough_memory_gets_a_deeper_drafter():
    deep = plan.make_plan(Budget(minutes=600), SPEEDS, MUCH_MEMORY, layers=None)
    shallow = plan.make_plan(Budget(minutes=600), SPEEDS, LITTLE_MEMORY, layers=None)
    short = plan.make_plan(Budget(minutes=60), SPEEDS, MUCH_MEMORY, layers=None)
    assert (deep.layers, shallow.layers, short.layers) == (4, 2, 2)
    assert deep.steps < shallow.steps
    resumed = plan.make_plan(Budget(minutes=600), SPEEDS, MUCH_MEMORY, layers=short.layers)
    assert resumed.layers == short.layers


@pytest.mark.parametrize("capacity", [MUCH_MEMORY, LITTLE_MEMORY])
@pytest.mark.parametrize("minutes", [5, 61, 600])
def test_a_plan_fills_its_time_and_trains_on_every_shard(minutes, capacity):
    planned = plan.make_plan(Budget(minutes=minutes), SPEEDS, capacity, layers=None)
    step_seconds = SPEEDS.step
    if planned.layers == plan.DEEP_LAYERS:
        step_seconds *= plan.DEEP_STEP_COST
    seconds = planned.replies * SPEEDS.reply + planned.steps * step_seconds
    assert 0.85 < seconds / (60 * minutes) < 1
    assert (planned.shards - 1) * capacity.shard_size < planned.replies <= planned.shards * capacity.shard_size
    assert {planned.shard_at(step) for step in range(planned.steps)} == set(range(planned.shards))


@pytest.mark.parametrize(("steps", "shards"), [(1, 1), (4, 3), (7, 7), (12, 4), (1000, 37)])
def test_a_shard_ends_where_the_next_one_starts(steps, shards):
    planned = plan.Plan(replies=100, steps=steps, layers=2, shards=shards)
    for shard in range(shards):
        end = planned.shard_end(shard)
        assert planned.shard_at(end - 1) == shard
        assert planned.shard_at(end) == shard + 1


def test_a_plan_has_no_more_shards_than_steps():
    planned = plan.make_plan(Budget(replies=10**6, steps=3), speeds=None, capacity=MUCH_MEMORY, layers=None)
    assert planned.shards == planned.steps == 3


def mlx_cache_limit():
    limit = mx.set_cache_limit(0)
    mx.set_cache_limit(limit)
    return limit


def test_a_run_restores_the_mlx_cache_limit_even_if_it_fails(llama, tmp_path):
    before = mlx_cache_limit()
    during = set()
    train(llama, tmp_path / "finished", 1, report=lambda _: during.add(mlx_cache_limit()))
    assert during == {requirements.MLX_CACHE_LIMIT} != {before}
    assert mlx_cache_limit() == before
    with pytest.raises(MlxSpecError, match="Raise --max-disk"):
        train(llama, tmp_path / "refused", 1, max_disk=0.001)
    assert mlx_cache_limit() == before


def test_a_run_that_cannot_fit_is_refused_before_anything_is_written(llama, tmp_path, monkeypatch):
    with pytest.raises(MlxSpecError, match="Raise --max-disk"):
        train(llama, tmp_path / "out", 1, max_disk=0.001)
    monkeypatch.setattr(requirements, "memory_bytes", lambda: 10**9)
    with pytest.raises(MlxSpecError, match=r"this machine has 1\.0 GB"):
        train(llama, tmp_path / "out", 1)
    assert not list(tmp_path.iterdir())


def test_a_run_writes_only_into_its_own_folder(llama, trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(MlxSpecError, match="not a training run"):
        train(llama, tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with TrainingRun(trained, JOB).locked(), pytest.raises(MlxSpecError, match="Another run"):
        train(llama, trained, 1)
    with pytest.raises(MlxSpecError, match="other --max-tokens, --seed"):
        train(llama, trained, 1, job=replace(JOB, max_tokens=9, seed=1))
    later = shutil.copytree(trained, tmp_path / "later")
    (later / "training/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MlxSpecError, match="another version"):
        train(llama, later, 1)
