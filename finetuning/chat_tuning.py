"""Chat tuning, which differs from pretraining in its records and in its samples."""

from contextlib import suppress
from itertools import islice

from config import GenerationConfig, UserError
from generation import Chat
from model import LanguageModel
from training.method import Method


class ChatTuning(Method):
    """Learns to predict the assistant's turns."""

    def sample(self, model: LanguageModel, settings: GenerationConfig) -> list[tuple[str, str]]:
        """Answer the sample prompts, or else the first questions of the validation data."""
        tokenizer = self.plan.tokenizer
        prompts = self.plan.config.logging.sample_prompts
        questions = [prompt for prompt in prompts if prompt]
        if prompts == [""]:  # the default, which a chat cannot answer
            for document in (
                each for corpus in self.plan.splits.validation[:1] for each in islice(corpus.documents(), 2)
            ):
                questions += [turn.content for turn in getattr(document, "turns", document) if turn.role == "user"][:1]
        samples = []
        for question in questions:
            ids = tokenizer.encode(question)
            is_too_long = len(ids) > 3 * model.config.seq_len // 4
            asked = tokenizer.decode(ids[-model.config.seq_len // 2 :]) if is_too_long else question  # as in training
            with suppress(UserError):  # the template alone fills the context
                samples.append((question, "\n" + Chat(model, tokenizer, settings).reply(asked)))
        return samples
