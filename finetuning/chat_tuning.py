"""Chat tuning, which differs from pretraining in its records and in its samples."""

from generation.chat import training_samples
from model import LanguageModel
from training.method import Method


class ChatTuning(Method):
    """Learns to predict the assistant's turns."""

    def sample(self, model: LanguageModel) -> list[tuple[str, str]]:
        """Answer the sample prompts, or else the first questions of the validation data."""
        plan = self.plan
        return training_samples(model, plan.tokenizer, plan.config, plan.splits.validation[0].documents())
