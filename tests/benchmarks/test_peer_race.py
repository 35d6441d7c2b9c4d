import pytest
import torch

from benchmarks import contestants
from benchmarks.peer_race import train_peer
from benchmarks.peers import Transformers, nanochat_commit
from benchmarks.race_clock import seconds_at
from config import UserError
from launch import World, make_plan
from training import Trainer


class OurModelAsPeer:
    """Learns nothing, and notes its batches."""

    def __init__(self, model):
        self.model = self.logits = model
        self.batches = []

    def train_step(self, tokens, targets, step):
        self.batches.append(tokens)
        return torch.zeros(())


def test_a_peer_gets_our_batches_and_is_scored_as_we_are(configure):
    config, batches = configure(training__stages=[]), []
    trainer = Trainer(config)
    hook = trainer.model.embedding.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    results = trainer.fit()
    hook.remove()
    peer = OurModelAsPeer(trainer.model.eval())
    curve = train_peer(peer, trainer.plan)
    assert torch.equal(torch.stack(peer.batches), torch.stack(batches[:12]))
    assert curve["bits_per_byte"] == pytest.approx([results["validation/bits_per_byte"]])


def test_the_transformers_peer_learns(configure):
    config = configure(training__max_steps=20, training__validate_every=1)
    torch.manual_seed(0)
    scores = train_peer(Transformers(config, 300, 0.01), make_plan(config, World()))["bits_per_byte"]
    assert scores[-1] < 0.7 * scores[0]


def test_a_folder_that_is_not_nanochat_is_refused(tmp_path):
    with pytest.raises(UserError, match="no nanochat/gpt.py"):
        nanochat_commit(str(tmp_path))


def test_a_staged_run_takes_the_sum_of_its_stages(monkeypatch):
    clock = [0.0]

    def steps(seconds):
        while True:
            clock[0] += seconds
            yield 0.0

    monkeypatch.setattr(contestants.time, "perf_counter", lambda: clock[0])
    stages = [contestants.Stage(0.4, 100, steps(1.0)), contestants.Stage(0.6, 200, steps(5.0))]
    report = contestants.measure(stages, 8)
    assert 1000 / report["speed"] == pytest.approx(4 * 1.0 + 3 * 5.0)
    assert seconds_at([200, 600, 1000], [report]).tolist() == pytest.approx([2.0, 9.0, 19.0])


def test_the_clock_runs_each_stage_at_its_own_shape(configure):
    stages = [{"start": 0, "seq_len": 8}, {"start": 0.5}]
    trainer, shapes = Trainer(configure(training__stages=stages, training__softmax_sample=0)), []
    trainer.model.embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    report = contestants.measure(contestants.firstlight(trainer), 2)
    assert shapes == [(16, 8), (4, 32)] and report["stage_shares"] == [0.5, 0.5]
