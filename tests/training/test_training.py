import json
import re
import shlex
import shutil
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import MlxSpecError, draft, load, stream_generate
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.identity import identity
from mlx_spec.checkpoints.vocabulary import VOCABULARY_FILE
from mlx_spec.cli.main import run
from mlx_spec.datasets.prompt_files import ChatPrompt
from mlx_spec.kernels import compilation
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.prompting.chat_template import prompt_tokens, user_turn
from mlx_spec.runs.corpus import Corpus, StoredReply
from mlx_spec.runs.run import TrainingJob, TrainingRun
from mlx_spec.training import pipeline, requirements, scoring, trainer, writer
from mlx_spec.training.batches import Batcher
from mlx_spec.training.export import export_pair
from mlx_spec.training.features import FeatureReader
from mlx_spec.training.loss import pair_logits
from mlx_spec.training.network import Network
from mlx_spec.training.plan import Budget
from mlx_spec.training.prompts import PromptSet
from mlx_spec.training.scoring import tokens_per_pass
from mlx_spec.training.starting_point import first_pair
from mlx_spec.training.window import ReplyWindow
from mlx_spec.zoo.cards import CARDS_FOLDER, Pairing, read_card
from mlx_spec.zoo.hub import Source
from tests.support.models import FIXTURES, HYBRID, assert_close, assert_same_bits, change_weights
from tests.support.trees import alone

PROMPTS = [ChatPrompt(user_turn(text), "any") for text in ("one", "two", "three", "four", "five")]
JOB = TrainingJob("tiny", max_tokens=24)
TRAINING_MESSAGES = [task.messages for task in PromptSet(PROMPTS, 0).next_training(4, stored=())]


def train(loaded, out, steps, bits=None, job=JOB, report=lambda _: None, replies=4, **limits):
    model, tokenizer = loaded
    budget = Budget(replies=replies, steps=steps, **limits)
    pipeline.train_pair(model, tokenizer, PROMPTS, TrainingRun(out, job), budget, bits, report)
    return out


def work_of(out):
    return out.with_name(f"{out.name}.training")


def stored_replies(loaded, out):
    return Corpus(work_of(out) / "corpus", loaded[1], loaded[0].vocab_size).replies


def random_replies(*lengths):
    """Return replies of these lengths to prompts of 12 tokens."""
    rng = np.random.default_rng(0)
    return [StoredReply("", rng.integers(500, size=12 + length, dtype=np.int32), 12) for length in lengths]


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
    replayed = tokens_per_pass(learned[0], stored_replies(llama, trained).values(), 8)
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
    start = first_pair(model, tokenizer, TargetShape.of(target), replace(JOB, weaver_only=weaver_only))
    # The noise fills the matrices that start at zero. Rounding to bfloat16 makes the export lossless.
    perturbed = {
        name: (value + mx.array(0.02 * rng.standard_normal(value.shape))).astype(mx.bfloat16).astype(mx.float32)
        for name, value in start.parameters.items()
    }
    config = start.dflash
    depth = config.block_size - 1

    # Run the training code on two replies, with the whole vocabulary, and keep the second reply's logits.
    replies = [FeatureReader(target, config.target_layer_ids).read(reply) for reply in random_replies(25, 30)]
    frozen_dflash = model.trained_drafter.dflash if weaver_only else None
    scales = mx.ones(hidden_size * len(config.target_layer_ids))
    batch = Batcher(target, config, scales, np.ones(vocab_size), frozen_dflash).batch(replies, rng)
    batch = batch._replace(head=target.head.rows(mx.arange(vocab_size)), logit_bias=mx.zeros(vocab_size))
    network = Network(start._replace(parameters=perturbed), target.backend.training_ops())
    dflash_logits, weaver_logits = (x.reshape(2, -1, depth, vocab_size)[1] for x in pair_logits(network, batch))

    # Run the inference code on the exported pair, at one of that reply's anchors.
    export_pair(tmp_path, network.pair, bits=None)
    exported, _ = load(HYBRID, precise=True, drafter=drafter_path if weaver_only else tmp_path, weaver=tmp_path)
    dflash = exported.trained_drafter.dflash
    reply = replies[1]
    anchors = np.array(batch.inputs.anchors[1])
    skipped = int(reply.start - anchors.min())
    anchor = reply.start + 18
    index = int(np.flatnonzero(anchors == anchor - skipped)[0])
    states = reply.states.astype(mx.float32)
    caches = dflash.make_caches()
    dflash.extend([caches], [states[skipped:anchor, :-hidden_size]])
    hidden = dflash.block([caches], [int(reply.tokens[anchor])], [config.block_size]).hidden[0][1:]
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
    export_pair(tmp_path, first_pair(model, tokenizer, TargetShape.of(model.target), JOB), bits=None)
    again, _ = load(HYBRID, drafter=tmp_path, precise=True, weaver="auto" if model.weaver else None)
    tokens = list(range(5, 30))
    before = draft(model, tokens, 2)
    after = draft(again, tokens, 2)
    assert after.tokens == before.tokens
    assert after.logprobs == pytest.approx(before.logprobs, abs=0.15)


def new_trainer(loaded, bits=None):
    """Return a trainer for a new pair, and a window of random replies."""
    model, tokenizer = loaded
    pair = first_pair(model, tokenizer, TargetShape.of(model.target), JOB)
    layer_ids = pair.dflash.target_layer_ids
    scales = mx.linspace(0.1, 3, len(layer_ids) * pair.dflash.hidden_size)
    batcher = Batcher(model.target, pair.dflash, scales, np.ones(model.vocab_size))
    window = ReplyWindow(random_replies(9, 20, 31, 50), FeatureReader(model.target, layer_ids).read, size=4, steps=3)
    return trainer.Trainer(pair, batcher, is_tuning=False, bits=bits, seed=0), window


def test_the_last_steps_run_with_the_weights_that_will_be_stored(tiny, llama, tmp_path, monkeypatch):
    # Training leaves out the vectors' rounding to bfloat16, which can change a loss as much as the quantization does.
    as_stored = trainer.as_stored
    monkeypatch.setattr(trainer, "as_stored", lambda x, bits: as_stored(x.astype(mx.bfloat16), bits).astype(x.dtype))
    quantizing, window = new_trainer(llama, bits=4)
    exact, _ = new_trainer(llama)
    assert [quantizing.train_step(window, 0.5) for _ in range(3)] == [exact.train_step(window, 0.5) for _ in range(3)]
    export_pair(tmp_path, quantizing.pair, bits=4)
    model, tokenizer = load(tiny(), drafter=tmp_path)
    stored_pair = first_pair(model, tokenizer, TargetShape.of(model.target), JOB)
    stored = trainer.Trainer(stored_pair, quantizing._batcher, is_tuning=True, bits=None, seed=0)
    stored.step = 3
    expected = stored.train_step(window, 0.9)
    error = abs(quantizing.train_step(window, 0.9) - expected)
    assert error < 0.1 * abs(exact.train_step(window, 0.9) - expected)


@pytest.mark.slow  # On a CPU, each fused kernel starts a C++ compiler.
def test_the_compiled_step_of_a_gpu_gives_the_same_losses_from_one_trace(tiny, monkeypatch):
    loaded = load(tiny(), backend="mlx")
    traces = Mock(wraps=trainer.pair_loss)
    monkeypatch.setattr(trainer, "pair_loss", traces)
    losses = {}
    for is_compiled in (False, True):
        traces.reset_mock()
        monkeypatch.setattr(compilation, "should_compile", lambda answer=is_compiled: answer)
        learner, window = new_trainer(loaded, bits=4)
        losses[is_compiled] = [learner.train_step(window, progress) for progress in (0.5, 0.6, 0.7, 0.9)]
    assert losses[True] == pytest.approx(losses[False], rel=0.002)
    assert traces.call_count == 1


def test_a_resumed_run_equals_an_uninterrupted_one(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "MAX_WINDOW", 6)
    whole = train(llama, tmp_path / "whole", 8, bits=4, replies=20)
    broken = tmp_path / "broken"
    add = Corpus.add
    train_step = trainer.Trainer.train_step
    steps_run = []

    def add_until_half_are_written(self, replies):
        if len(self.replies) >= 10:
            raise KeyboardInterrupt
        add(self, replies)

    def interrupted_once(self, window, progress):
        steps_run.append(self.step)
        if steps_run == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_step(self, window, progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(writer, "max_batch_size", lambda: 3)
        patch.setattr(Corpus, "add", add_until_half_are_written)
        train(llama, broken, 8, bits=4, replies=20)
    assert 10 <= len(stored_replies(llama, broken)) < 20
    monkeypatch.setattr(pipeline, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(llama, broken, 8, bits=4, replies=20)
    train(llama, broken, 8, bits=4, replies=20)
    assert steps_run == [0, 1, 2, 2, 3, 4, 5, 6, 7]
    assert len(stored_replies(llama, broken)) == 20
    for file in ("model.safetensors", "weaver/weaver.safetensors"):
        expected = mx.load(str(whole / file))
        for name, array in mx.load(str(broken / file)).items():
            assert_same_bits(array, expected[name])


class SimulatedTime:
    """A clock that moves only when a reply is written or a step is taken."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.slowdown = lambda: 1
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        write = writer.ReplyWriter.write

        def timed_write(reply_writer, tasks, corpus, memory, on_reply):
            write(reply_writer, tasks, corpus, memory, lambda: self.spend(2))

        def timed_step(learner, window, progress):
            self.spend(3)
            learner.step += 1
            learner.token_mass += 1
            return 1.0

        monkeypatch.setattr(writer.ReplyWriter, "write", timed_write)
        monkeypatch.setattr(trainer.Trainer, "train_step", timed_step)

    def spend(self, seconds):
        self.now += seconds * self.slowdown()


@pytest.mark.parametrize("later_slowdown", [0.5, 1, 1.6])
@pytest.mark.slow
def test_a_run_keeps_to_its_minutes_even_if_the_machine_changes_speed(llama, tmp_path, monkeypatch, later_slowdown):
    clock = SimulatedTime(monkeypatch)
    clock.slowdown = lambda: later_slowdown if clock.now > 30 else 1
    sizes = {"steps": None, "replies": None, "job": replace(JOB, max_tokens=4)}
    train(llama, tmp_path, minutes=3, **sizes)
    assert clock.now == pytest.approx(180, rel=0.15)
    first_replies = len(stored_replies(llama, tmp_path))

    finished_at = clock.now
    train(llama, tmp_path, minutes=3, **sizes)
    assert clock.now == finished_at
    train(llama, tmp_path, minutes=6, **sizes)
    assert clock.now == pytest.approx(360, rel=0.15)
    assert len(stored_replies(llama, tmp_path)) > first_replies


def test_a_short_run_says_how_many_minutes_would_answer_all_prompts(llama, tmp_path, monkeypatch):
    SimulatedTime(monkeypatch)
    prompts = [ChatPrompt(user_turn(f"Count to {number}."), "any") for number in range(40)]

    def advice(minutes):
        run = TrainingRun(tmp_path, replace(JOB, max_tokens=4))
        return " ".join(pipeline.train_pair(*llama, prompts, run, Budget(minutes), None, print).advice)

    found = re.search(r"only 12 of your 35 training prompts. To train on them all, .* --minutes (\d+)", advice(1))
    assert "training prompts" not in advice(int(found[1]))


def test_a_new_pair_is_compared_with_the_drafter_that_the_model_has_now(llama, trained, tmp_path, monkeypatch):
    card = SimpleNamespace(pairings=[Pairing("the present one", Source(str(trained)), least_tokens_per_pass=0)])
    monkeypatch.setattr(scoring, "cards_of", lambda *_: [card])
    monkeypatch.setattr(PromptSet, "held_out", lambda self, _: self.given_training[:2])  # It has learned these.
    outcome = pipeline.train_pair(*llama, PROMPTS, TrainingRun(tmp_path, JOB), Budget(replies=4, steps=1), None, print)
    assert outcome.present_drafter == "the present one"
    assert outcome.scores[0].before > 2 * outcome.scores[0].after
    assert "no better than the drafter that you have now" in outcome.advice[0]
    assert "--drafter auto" in outcome.advice[-1]


def test_a_new_pair_is_compared_with_a_small_model_that_drafts_now(llama, tiny, tmp_path, monkeypatch):
    card = SimpleNamespace(pairings=[Pairing("a small model", Source(str(tiny())))])
    monkeypatch.setattr(scoring, "cards_of", lambda *_: [card])
    outcome = pipeline.train_pair(*llama, PROMPTS, TrainingRun(tmp_path, JOB), Budget(replies=4, steps=1), None, print)
    assert outcome.present_drafter == "a small model"
    assert outcome.scores[0].before > 1.5 > outcome.scores[0].after


def test_a_run_reuses_the_replies_of_another_and_writes_only_the_rest(llama, trained, tmp_path):
    lines = []
    run = TrainingRun(tmp_path / "out", JOB)
    pipeline.train_pair(*llama, [], run, Budget(replies=6, steps=1, corpora=(trained,)), None, lines.append)
    assert len(stored_replies(llama, run.out)) == 2
    assert " on 6 replies " in lines[1]
    with pytest.raises(MlxSpecError, match="holds no replies"):
        train(llama, tmp_path / "refused", 1, corpora=(tmp_path / "missing",))
    assert not (tmp_path / "refused").exists()


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_disk_space_is_estimated_from_the_plan_and_not_from_the_cap(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "_disk_available_to", lambda run: 10**8)
    monkeypatch.setattr(requirements, "_gigabytes", lambda size: size / 1e9)
    lines = []
    train(llama, tmp_path / "out", 1, report=lines.append, max_disk=500)
    estimate = 1e9 * float(re.search(r"about (\S+) GB of disk", lines[0])[1])
    peak = folder_size(tmp_path) + (tmp_path / "out.training/checkpoint.safetensors").stat().st_size
    assert estimate == pytest.approx(peak, rel=0.1)
    with pytest.raises(MlxSpecError, match=r"0\.10 GB is free"):
        train(llama, tmp_path / "long", 1, replies=10**7)


def test_no_more_replies_are_written_than_fit_in_the_cap(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_spec.training.data.MAX_WRITTEN_PROMPT_TOKENS", 200)
    pair = first_pair(*llama, TargetShape.of(llama[0].target), JOB)
    needs = requirements.Requirements.of(pair, JOB.max_tokens, 0, requirements.SequenceBytes(0, 0), 0)
    train(llama, tmp_path, 1, replies=10**6, max_disk=(needs.disk_besides_replies + 50_000) / 1e9)
    assert 25_000 < folder_size(work_of(tmp_path) / "corpus") < 50_000


def mlx_cache_limit():
    limit = mx.set_cache_limit(0)
    mx.set_cache_limit(limit)
    return limit


def test_a_run_restores_the_mlx_cache_limit_even_if_it_fails(llama, tmp_path, request):
    before = requirements.MLX_CACHE_LIMIT // 4  # On a GPU, `load` has left the same limit as a run sets.
    request.addfinalizer(partial(mx.set_cache_limit, mx.set_cache_limit(before)))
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
    work_of(later).mkdir()
    (work_of(later) / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MlxSpecError, match="another version"):
        train(llama, later, 1)


def test_the_result_holds_no_prompts_and_the_work_is_private(trained):
    names = {str(path.relative_to(trained)) for path in trained.rglob("*") if path.is_file()}
    assert names <= {"README.md", "config.json", "model.safetensors", "weaver/weaver.safetensors", VOCABULARY_FILE}
    for path in (work_of(trained), *work_of(trained).rglob("part-*")):
        assert path.stat().st_mode & 0o077 == 0


def test_a_run_knows_its_model_by_the_weights_and_not_by_the_name(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / "model")
    arguments = ["train", "--replies", "3", "--steps", "1", "-m", "6", "--out", str(tmp_path / "out"), "--model"]
    assert run([*arguments, str(model)]) == 0
    moved = model.rename(tmp_path / "moved")
    (moved / ".DS_Store").write_text("Finder's")
    assert run([*arguments, f"{moved}/"]) == 0
    assert "Resuming at step 1" in capsys.readouterr().err
    change_weights(moved)
    assert run([*arguments, f"{moved}/"]) == 2
    assert "other --model" in capsys.readouterr().err


@pytest.fixture
def bundled(tiny, trained, tmp_path, monkeypatch):
    """Give the tiny model a card with a bundled pair, and return the pair's folder."""
    models = tmp_path / "models"
    pair = shutil.copytree(trained, models / "tiny")
    (pair / "weaver/weaver.safetensors").rename(pair / "weaver.safetensors")
    shutil.copy(CARDS_FOLDER / "smollm2-135m.toml", models)
    card = read_card(models / "smollm2-135m.toml")
    pairing = Pairing("tiny (bundled)", Source(str(pair)), least_tokens_per_pass=0)
    card = replace(card, structure={}, pairings=(pairing,))
    monkeypatch.setattr("mlx_spec.zoo.cards.all_cards", lambda: {card.name: card})
    monkeypatch.setattr("mlx_spec.runs.run.CARDS_FOLDER", models)
    return pair


def replace_pair(pair, llama):
    shutil.rmtree(pair)
    export_pair(pair, first_pair(*llama, TargetShape.of(llama[0].target), replace(JOB, seed=7)), bits=4)


@pytest.mark.parametrize("flags", [["--drafter", "auto"], ["--weaver-only"]])
def test_a_run_is_resumed_after_the_bundled_pair_was_replaced(tiny, llama, bundled, tmp_path, capsys, flags):
    arguments = ["train", "--model", str(tiny()), *flags, "--replies", "3", "-m", "6", "--out", str(tmp_path / "out")]
    assert run([*arguments, "--steps", "1"]) == 0
    replace_pair(bundled, llama)
    assert run([*arguments, "--steps", "2"]) == 0
    assert "Resuming at step 1." in capsys.readouterr().err
    model_card = (tmp_path / "out/README.md").read_text()
    assert "`tiny`" in model_card and str(tmp_path) not in model_card


def test_a_weaver_keeps_its_dflash_after_the_bundled_pair_was_replaced(
    tiny, llama, bundled, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(scoring.Outcome, "is_recommended", True)
    out = tmp_path / "out"
    trained_on = identity(bundled)
    sizes = ["--replies", "3", "--steps", "1", "-m", "6"]
    assert run(["train", "--model", str(tiny()), "--weaver-only", *sizes, "--out", str(out)]) == 0
    printed = shlex.split(capsys.readouterr().out.partition("Use it with: ")[2])
    flags = dict(zip(printed[::2], printed[1::2], strict=True))
    uploaded = re.search(r"--drafter THIS_REPOSITORY/(\S+)", (out / "README.md").read_text())[1]

    replace_pair(bundled, llama)
    shutil.rmtree(work_of(out))
    assert identity(load(tiny())[0].drafter_path) != trained_on
    for drafter in (flags["--drafter"], "auto", out / uploaded):
        model, _ = load(flags["--model"], drafter=drafter, weaver=flags["--weaver"])
        assert (identity(model.drafter_path), model.weaver_path) == (trained_on, out)
