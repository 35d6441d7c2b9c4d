"""Looking at the model during a run: validation, tasks and samples. All ranks take part, as FSDP needs."""

from data import OrderedBatches
from evaluation import evaluating, load_tasks, score_corpus, score_task, summarise
from generation import Chat, generate
from model import GPT
from training.learner import Learner
from training.parallel import root_gathered
from training.plan import Plan


class Assessor:
    def __init__(self, plan: Plan, learner: Learner) -> None:
        self.plan, self.config, self.learner = plan, plan.config, learner
        self.tasks = load_tasks(self.config.training.tasks, self.config.training.task_limit)

    def validate(self) -> dict[str, float]:
        learner, world = self.learner, self.learner.world
        shape = (learner.pass_rows * world.size, self.config.model.seq_len)  # no larger than a pass of training
        scores = {}
        with root_gathered(learner.objective):
            for corpus in self.plan.splits.validation:
                batches = OrderedBatches(corpus, self.plan.tokenizer, shape)
                scores[corpus.name] = score_corpus(
                    learner.objective, batches, learner.precision, world.rank, world.size, world.sum
                )
        return {f"validation/{key}": value for key, value in summarise(scores).items()}

    def score_tasks(self) -> dict[str, float]:
        model, tokens = self.learner.model, min(2048, self.learner.pass_rows * self.config.model.seq_len)
        if not isinstance(model, GPT):
            return {}
        with root_gathered(self.learner.objective), evaluating(model, self.learner.precision):
            scores = {
                name: score_task(model, self.plan.tokenizer, items, tokens, name) for name, items in self.tasks.items()
            }
        return {
            f"tasks/{name}/{key}": score[key]
            for name, score in scores.items()
            for key in ("accuracy", "normalized_accuracy")
        }

    def samples(self) -> list[tuple[str, str]]:
        """Each prompt with its continuation, always from the same seed, so that only the model differs."""
        model, tokenizer, prompts = self.learner.model, self.plan.tokenizer, self.config.logging.sample_prompts
        if not isinstance(model, GPT):
            return []
        settings = self.config.generation
        settings = settings.model_copy(update={"seed": self.config.seed if settings.seed is None else settings.seed})
        with root_gathered(self.learner.objective), evaluating(model, self.learner.precision):
            if self.config.data.format == "chat":
                return [(prompt, "\n" + Chat(model, tokenizer, settings).reply(prompt)) for prompt in prompts if prompt]
            return list(zip(prompts, generate(model, tokenizer, prompts, settings), strict=True))
