"""Chat tuning, which differs from pretraining in its records and in its samples."""

from itertools import islice

from config import GenerationConfig, UserError
from generation import Chat
from model import LanguageModel
from training.method import Method


class ChatTuning(Method):
    """Learns to predict the assistant's turns."""

    def sample(self, model: LanguageModel, settings: GenerationConfig) -> list[tuple[str, str]]:
        """Answer the sample prompts, or else the first questions of the validation data."""
        questions = self.plan.config.logging.sample_prompts
        if questions == [""] and self.plan.splits.validation:  # the default, which a chat cannot answer
            questions = []
            for document in islice(self.plan.splits.validation[0].documents(), 2):
                turns = getattr(document, "turns", document)  # with grpo, it is a Question
                questions += [turn.content for turn in turns if turn.role == "user"][:1]
        tokenizer = self.plan.tokenizer
        samples = []
        for question in filter(None, questions):
            ids = tokenizer.encode(question)
            is_too_long = len(ids) > 3 * model.config.seq_len // 4
            asked = tokenizer.decode(ids[-model.config.seq_len // 2 :]) if is_too_long else question  # as in training
            try:
                answer = Chat(model, tokenizer, settings).reply(asked)
            except UserError as error:  # the template alone fills the context
                answer = f"({error})"
            samples.append((question, "\n" + answer))
        return samples
