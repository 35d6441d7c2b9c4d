"""One run of a peer, on exactly the batches that Firstlight gets, and scored by Firstlight's own validation."""

from contextlib import closing
from itertools import islice

from torch import Tensor, nn

from benchmarks.peers import Peer
from config import notice
from launch import Plan, World
from launch.data import open_batches
from model import Objective, Precision
from training.validation import validate


class Logits(nn.Module):
    """A peer as a module from tokens to logits."""

    def __init__(self, peer: Peer) -> None:
        super().__init__()
        self.peer = peer

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, time) -> (batch, time, vocabulary)"""
        return self.peer.logits(tokens)


def train_peer(peer: Peer, plan: Plan) -> dict[str, list[float]]:
    """The tokens and the bits per byte at each validation."""
    training = plan.config.training
    shape = (training.batch_size, plan.config.model.seq_len)
    device = plan.precision.device
    objective = Objective(Logits(peer))
    curve: dict[str, list[float]] = {"tokens": [], "bits_per_byte": []}
    with closing(open_batches(plan, World(), plan.cursors, 0)) as stream:
        for step, (batch, _) in enumerate(islice(stream, plan.length.steps), start=1):
            loss = peer.train_step(batch.tokens.to(device), batch.targets.to(device), step - 1)
            if step == plan.length.steps or (training.validate_every and step % training.validate_every == 0):
                scores = validate(objective, plan.splits.validation, plan.tokenizer, shape, Precision(device), World())
                curve["bits_per_byte"].append(scores["validation/bits_per_byte"])
                curve["tokens"].append(plan.length.tokens_at(step))
                notice(f"step {step}: training loss {loss:.4f}")
    return curve
