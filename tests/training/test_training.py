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
from mlx_spec.training import pipeline, plan, trainer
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

PROMPTS = [ChatPrompt(user_turn(text), "any") for text in ("one", "two", "three", "four", "five")]
JOB = TrainingJob("tiny", max_tokens=24)
LEARNT = [task.messages for task in PromptSet(PROMPTS, 0).training(4)]


def train(loaded, out, steps, bits=None, job=JOB, report=lambda _: None, **budget):
    pipeline.train_pair(
        *loaded, PROMPTS, TrainingRun(out, job), Budget(**{"replies": 4, "steps": steps, **budget}), bits, report
    )
    return out


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("pair"), 30, bits=4)


def acceptance(loaded, **options):
    model, tokenizer = loaded
    tokens = passes = 0
    for messages in LEARNT:
        prompt = prompt_tokens(tokenizer, messages)
        plain, drafted = (list(stream_generate(model, tokenizer, prompt, 24, tree_size=n, **options)) for n in (1, 8))
        assert [r.token for r in plain] == [r.token for r in drafted]
        tokens, passes = tokens + len(drafted) - 1, passes + drafted[-1].stats.passes
    return tokens / passes


def test_a_tiny_run_learns_its_replies(tiny, llama, trained, tmp_path):
    learnt, untrained = (load(tiny(), drafter=out, lookup=False) for out in (trained, train(llama, tmp_path, 1)))
    assert acceptance(learnt) > 2 * acceptance(untrained)
    assert acceptance(learnt, temperature=0.05, seed=1) > 1.2
    replayed = tokens_per_pass(learnt[0], (trained / "training/replies").iterdir(), 8)
    assert replayed == pytest.approx(acceptance(learnt), rel=0.1)
    assert "| yours | 1.00 |" in (card := (trained / "README.md").read_text())
    assert str(tiny().parent) not in card
    # What the `dflash` package needs: it loads every such file, and insists on this key.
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
    model, tokenizer = load(HYBRID, drafter=drafter and FIXTURES / drafter, precise=True, lookup=False)
    target, rng = model.target, np.random.default_rng(0)
    start = first_pair(model, tokenizer, TargetShape.of(target), replace(JOB, weaver_only=weaver_only), 2)
    shaken = {
        name: (value + mx.array(0.02 * rng.standard_normal(value.shape))).astype(mx.bfloat16).astype(mx.float32)
        for name, value in start.parameters.items()
    }
    config, depth = start.dflash, start.dflash.block_size - 1
    tasks = [Task(text, user_turn(text)) for text in ("a", "b")]
    ReplyWriter(model, tokenizer, config.target_layer_ids, 30, 0).write(tasks, tmp_path, lambda: None)
    corpus = Corpus(reply_paths(tmp_path, tasks), 512)
    batcher = Batcher(
        target,
        config,
        mx.ones(128 * len(config.target_layer_ids)),
        model.trained_drafter.dflash if weaver_only else None,
    )
    batch = batcher.batch(corpus, [0, 1], rng)._replace(head=target.head.rows(mx.arange(512)), logit_bias=mx.zeros(512))
    network = Network(start._replace(parameters=shaken), target.backend.training_ops())
    drafted, woven = (logits.reshape(2, -1, depth, 512)[1] for logits in pair_logits(network, batch))

    export_pair(tmp_path, network.pair, None)
    names = {"drafter": FIXTURES / drafter if weaver_only else tmp_path, "weaver": tmp_path}
    trained_drafter = load(HYBRID, precise=True, **names)[0].trained_drafter
    reply, anchors = StoredReply.read(corpus.paths[1]), batch.inputs.anchors[1]
    skipped = reply.first - anchors.min()
    index = int(np.flatnonzero(anchors == anchors.min() + 18)[0])
    anchor, states = reply.first + 18, reply.states.astype(mx.float32)
    stores = trained_drafter.dflash.make_caches()
    trained_drafter.dflash.extend(stores, states[int(skipped) : anchor, :-128])
    hidden = trained_drafter.dflash.block(stores, int(reply.tokens[anchor]), depth + 1)[1:]
    assert_close(logits := trained_drafter.dflash.logits(hidden), drafted[index], 1e-3)
    pools, chain = mx.tile(mx.arange(512), (depth, 1)), TreeLayout.chain(0, depth)
    score = trained_drafter.weaver.scorer(states[anchor - 1 : anchor, -128:], hidden, pools, logits)
    wave = ExpansionStep(mx.array(reply.tokens[anchor : anchor + depth]), chain.depths, chain.mask)
    assert_close(score(wave), log_softmax(woven[index]), 1e-3)


@pytest.mark.parametrize("drafter", ["dflash_legacy", "uzu_bundle"])
def test_a_pair_that_is_read_for_tuning_and_written_again_drafts_as_before(drafter, tmp_path):
    model, tokenizer = load(HYBRID, drafter=FIXTURES / drafter, precise=True)
    export_pair(tmp_path, first_pair(model, tokenizer, TargetShape.of(model.target), JOB, 2), None)
    again, _ = load(HYBRID, drafter=tmp_path, precise=True, weaver=model.weaver and "auto")
    before, after = (draft(m, list(range(5, 30)), 2) for m in (model, again))
    assert after.tokens == before.tokens
    assert after.logprobs == pytest.approx(before.logprobs, abs=0.15)


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_to_its_disk(llama, tmp_path, monkeypatch):
    needs = plan.Needs.of(first_pair(*llama, TargetShape.of(llama[0].target), JOB, 4), 24, 0, 0)
    budget = {"replies": 20, "max_disk": (needs.files + 16 * needs.reply) / 1e9}
    whole, broken = train(llama, tmp_path / "whole", 4, **budget), tmp_path / "broken"
    train_step, steps_run, lots = trainer.Trainer.train_step, [], set()

    def interrupted_once(self, corpus, steps):
        steps_run.append(self.step)
        lots.add(frozenset(path.name for path in (broken / "training/replies").iterdir()))
        assert folder_size(broken) < budget["max_disk"] * 1e9
        if steps_run == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_step(self, corpus, steps)

    monkeypatch.setattr(pipeline, "SAVE_EVERY", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(llama, broken, 4, **budget)
    min((broken / "training/replies").iterdir()).unlink()
    train(llama, broken, 4, **budget)
    assert steps_run == [0, 1, 2, 2, 3]
    assert len(lots) == 3 and sum(map(len, lots)) == len(frozenset.union(*lots)) == 20
    for file in ("model.safetensors", "weaver/weaver.safetensors"):
        expected = mx.load(str(whole / file))
        for name, array in mx.load(str(broken / file)).items():
            assert_same_bits(array, expected[name])


@pytest.mark.slow
def test_the_size_of_a_run_follows_from_its_minutes_and_is_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline._Work, "_measure", lambda _: plan.Speeds(reply=1.0, step=1.0, spent=6.0))
    lines = []
    train(llama, tmp_path, None, report=lines.append, replies=None, minutes=0.5)
    assert lines[0].startswith("It needs at most") and lines[1].startswith("12 steps on 9 replies")
    monkeypatch.setattr(pipeline._Work, "_measure", None)
    train(llama, tmp_path, None, report=lines.append, replies=None, minutes=0.5)
    assert lines[-2:] == [lines[1], "Resuming at step 12."]


def test_a_long_run_gets_a_deeper_drafter_if_there_is_room():
    budget, speeds = Budget(minutes=600), plan.Speeds(reply=0.1, step=1.0, spent=0.0)
    deep, shallow = (plan.make_plan(budget, speeds, plan.Room(0, 1000, room), None) for room in (True, False))
    assert (deep.layers, shallow.layers, deep.lots) == (4, 2, 144)
    assert deep.steps < shallow.steps == 19080


def test_a_run_that_cannot_fit_is_refused_before_anything_is_written(llama, tmp_path, monkeypatch):
    with pytest.raises(MlxSpecError, match="Raise --max-disk"):
        train(llama, tmp_path / "out", 1, max_disk=0.001)
    monkeypatch.setattr(plan, "memory_bytes", lambda: 10**9)
    with pytest.raises(MlxSpecError, match=r"this machine has 1\.0 GB"):
        train(llama, tmp_path / "out", 1)
    assert not list(tmp_path.iterdir())


def test_it_writes_only_into_its_own_folder(llama, trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(MlxSpecError, match="not a training run"):
        train(llama, tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with TrainingRun(trained, JOB).claimed(), pytest.raises(MlxSpecError, match="Another run"):
        train(llama, trained, 1)
    with pytest.raises(MlxSpecError, match="other --max-tokens, --seed"):
        train(llama, trained, 1, job=replace(JOB, max_tokens=9, seed=1))
    later = shutil.copytree(trained, tmp_path / "later")
    (later / "training/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MlxSpecError, match="another version"):
        train(llama, later, 1)
