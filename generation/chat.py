"""A conversation with a model, rendered by the template that it was trained with."""

from collections.abc import Callable, Iterator

from config import GenerationConfig, UserError
from generation.continuation import Continuation, Prompt
from generation.replies import require_settings
from model import LanguageModel
from model.sampling import grow, sample_seed
from tokenizer import Tokenizer
from tokenizer.chat import SEARCH_REQUEST, ChatEncoder, Message

MAX_SEARCHES = 8  # in one reply


class Chat:
    """A conversation that keeps its history, and forgets the oldest exchanges as the context fills."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        settings: GenerationConfig | None = None,
        system: str | None = None,
        search: Callable[[str], str] | None = None,
    ) -> None:
        """`search` answers the model's search requests. Without it, a request ends the reply."""
        self.model = model
        self.tokenizer = tokenizer
        self.settings = require_settings(settings)
        self.search = search
        self.encoder = ChatEncoder(tokenizer)
        self.messages = [Message("system", system)] if system else []

    def reset(self) -> None:
        """Forget everything but the system turn."""
        self.messages = [message for message in self.messages if message.role == "system"]

    def reply(self, text: str) -> str:
        """Return the model's whole reply to a user's message."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """Yield the reply as it is written, with the think and search tokens spelled out."""
        message = Message("user", text)
        for searches in range(MAX_SEARCHES + 1):
            prompt = Prompt(self._add(message), is_question=True, stop_ids=self.encoder.stop_ids)
            turn = Continuation(self.tokenizer, prompt, self.settings, sample_seed(self.settings, 0))
            try:
                for _ in grow(self.model, [turn], self.settings, self.tokenizer.vocab_size):
                    yield turn.new_text()
            finally:  # an interrupted reply stays in the history as far as it got
                self.messages.append(Message("assistant", turn.text))
            request = SEARCH_REQUEST.search(turn.text)
            if request is None or self.search is None or searches == MAX_SEARCHES:
                return
            message = Message("tool", self.search(request[1]))

    def _add(self, message: Message) -> list[int]:
        """Add a turn, and return the prompt. The oldest exchanges make room for the reply, but no system turn does."""
        seq_len = self.model.config.seq_len
        room = seq_len - min(self.settings.max_new_tokens, seq_len // 2)
        messages = [*self.messages, message]
        while True:
            ids = self.encoder.encode_prompt(messages)
            questions = [index for index, turn in enumerate(messages) if turn.role == "user"]
            if len(ids) <= room or len(questions) == 1:
                break
            del messages[questions[0] : questions[1]]
        if len(ids) > seq_len:
            raise UserError(f"With the {message.role}'s turn, the chat has {len(ids):,} tokens. {seq_len:,} fit.")
        self.messages = messages
        return ids
