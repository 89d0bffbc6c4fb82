import json

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec import MlxSpecError, load, stream_generate
from mlx_spec.chat.prompt_files import Prompt
from mlx_spec.chat.template import prompt_tokens, user_turn
from mlx_spec.kernels.frontier import Wave
from mlx_spec.kernels.layout import Layout
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.training import pair, trainer
from mlx_spec.training.batches import Corpus
from mlx_spec.training.export import export_pair
from mlx_spec.training.network import Network, Sizes, initial_parameters
from mlx_spec.training.run import DataPlan, claim_folder, digest
from tests.support.models import EOS, assert_close, assert_same_bits

PROMPTS = [Prompt(user_turn(text), "any") for text in ("one", "two", "three", "four")]
PLAN = DataPlan("tiny", digest(PROMPTS), replies=6, max_tokens=24, seed=0)


def train(llama, out, steps, bits=None, plan=PLAN):
    pair.train_pair(*llama, PROMPTS, plan, steps, out, bits, report=lambda _: None)
    return out


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("pair"), 40, bits=4)


def tokens_per_pass(folder, drafter, **options):
    model, tokenizer = load(folder, drafter=drafter, lookup=False)
    results = []
    for prompt in PROMPTS:
        tokens = prompt_tokens(tokenizer, prompt.messages)
        plain, drafted = (list(stream_generate(model, tokenizer, tokens, 24, tree_size=n, **options)) for n in (1, 8))
        assert [r.token for r in plain] == [r.token for r in drafted]
        results.append(drafted[-1].stats.tokens_per_pass)
    return np.mean(results)


def test_a_tiny_run_learns_its_replies(tiny, llama, trained, tmp_path):
    assert tokens_per_pass(tiny(), trained) > 2 * tokens_per_pass(tiny(), train(llama, tmp_path, 1))
    assert tokens_per_pass(tiny(), trained, temperature=0.05, seed=1) > 1.2


def test_training_and_inference_give_the_same_logits(tiny, trained, tmp_path):
    target, sizes = load(tiny(), precise=True)[0].target, Sizes.for_target(128, 1)
    rng = np.random.default_rng(0)
    parameters = {
        name: (value + mx.array(0.05 * rng.standard_normal(value.shape))).astype(mx.bfloat16).astype(mx.float32)
        for name, value in initial_parameters(sizes, 0).items()
    }
    corpus = Corpus(sorted((trained / "training/replies").iterdir()), target, sizes, EOS)
    corpus.feature_scales = mx.ones(128)
    batch = corpus.batch([0, 1], rng)
    batch = batch._replace(head=target.head.rows(mx.arange(512)), logit_bias=mx.zeros(512))
    network = Network(sizes, parameters, target.backend.training_ops())
    drafted, woven = (logits.reshape(2, -1, 7, 512)[1] for logits in trainer.pair_logits(network, batch))

    export_pair(tmp_path, parameters, sizes, target, [0], EOS, None)
    speculator = load(tiny(), drafter=tmp_path, precise=True)[0].speculator
    reply = mx.load(str(corpus.paths[1]))
    index = int(batch.inputs.anchors[1].argmin())
    anchor, states = int(batch.inputs.anchors[1, index]), reply["states"].astype(mx.float32)
    stores = speculator.dflash.new_stores()
    speculator.dflash.extend(stores, states[:anchor, :128])
    hidden = speculator.dflash.block(stores, reply["tokens"][anchor].item(), 8)[1:]
    assert_close(logits := speculator.dflash.logits(hidden), drafted[index])
    score = speculator.weaver.scorer(states[anchor - 1 : anchor, 128:], hidden, mx.tile(mx.arange(512), (7, 1)), logits)
    chain = Layout.chain(0, 7)
    assert_close(
        score(Wave(reply["tokens"][anchor : anchor + 7], chain.depths, chain.visible)), log_softmax(woven[index])
    )


def test_a_resumed_run_equals_an_unbroken_one(llama, tmp_path, monkeypatch):
    whole, broken = train(llama, tmp_path / "whole", 4), tmp_path / "broken"
    train_step, steps_run = trainer.Trainer.train_step, []

    def interrupted_once(self):
        steps_run.append(self.step)
        if steps_run == [0, 1, 2]:
            raise KeyboardInterrupt
        return train_step(self)

    monkeypatch.setattr(pair, "SAVE_EVERY", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(llama, broken, 4)
    (broken / "training/replies/000003.safetensors").unlink()
    train(llama, broken, 4)
    assert steps_run == [0, 1, 2, 2, 3]
    for file in ("model.safetensors", "weaver.safetensors"):
        expected = mx.load(str(whole / file))
        for name, array in mx.load(str(broken / file)).items():
            assert_same_bits(array, expected[name])


def test_it_writes_only_into_its_own_folder(llama, trained, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(MlxSpecError, match="not a training run"):
        train(llama, tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with claim_folder(trained, PLAN), pytest.raises(MlxSpecError, match="Another run"):
        train(llama, trained, 1)
    with pytest.raises(MlxSpecError, match="other --max-tokens, --seed"):
        train(llama, trained, 1, plan=DataPlan("tiny", digest(PROMPTS), 6, 9, 1))


def test_the_model_writes_the_prompts_that_are_left_open(trained):
    assert len(json.loads((trained / "training/prompts.json").read_text())) == 2
    assert len(list((trained / "training/replies").iterdir())) == 6
