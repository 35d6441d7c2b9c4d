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
        samples = []
        for question in filter(None, questions):
            try:
                answer = Chat(model, self.plan.tokenizer, settings).reply(question)
            except UserError as error:  # too long a question must not stop the run
                answer = f"({error})"
            samples.append((question, "\n" + answer))
        return samples
