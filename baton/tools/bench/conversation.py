"""Conversations: each turn resends all that was said, the model's answers included."""

from collections.abc import Callable

from baton.tools.bench.answers import TimedAnswer
from baton.tools.bench.figures import Figures, cached_share, percentiles
from baton.tools.bench.prompts import Prompt
from baton.tools.bench.runs import Endpoint, Run
from baton.tools.output import note
from baton.tools.workloads import Workload


class Conversations(Run):
    """Each has a prefix of its own, so that its first turn finds nothing cached."""

    def __init__(self, target: Endpoint, workload: Workload) -> None:
        super().__init__(target, workload)
        self._opening_tokens = workload.input_tokens + workload.turn_tokens
        self._openings = [
            target.prompts.make(self._opening_tokens) for _ in range(workload.requests)
        ]
        self._later: list[TimedAnswer] = []

    async def send(self, index: int, due: float | None, on_done: Callable[[], None]) -> None:
        workload, prompt = self.workload, self._openings[index]
        length = self._opening_tokens
        for turn in range(workload.turns):
            exchange = self.target.exchange(
                prompt, workload.output_tokens, with_ids=isinstance(prompt, list)
            )
            await self.target.client.send(exchange, None if turn else due)
            on_done()
            if not (answer := self.read(exchange, length, workload.output_tokens)):
                return self._give_up(turn, "an earlier turn failed", on_done)
            (self._later if turn else self.unshared).append(answer)
            if isinstance(prompt, list) and len(answer.token_ids) != workload.output_tokens:
                cause = "the server ignores return_token_ids; give --tokenizer to send text"
                return self._give_up(turn, cause, on_done)
            prompt = self._next_prompt(prompt, answer)
            length = answer.prompt_tokens + workload.output_tokens + workload.turn_tokens

    def finish(self) -> Figures:
        if self.miscounted and all(a.prompt_tokens == self._opening_tokens for a in self.unshared):
            note(
                f"warning: in {len(self.miscounted)} of {len(self._later)} later turns, the last "
                "answer's text came back as other tokens, which no cache holds. "
                "Leave out --tokenizer to resend the very ids"
            )
            self.miscounted.clear()
        figures: Figures = {}
        for name, answers in ("first", self.unshared), ("later", self._later):
            for token, ordinal in enumerate(("first", "second")):
                seconds = [a.arrivals[token] for a in answers if len(a.arrivals) > token]
                figures |= percentiles(f"{name}_turn_{ordinal}_token", seconds)
        return figures | {"later_turn_cached_share": cached_share(self._later)}

    def _give_up(self, turn: int, cause: str, on_done: Callable[[], None]) -> None:
        for _ in range(turn + 1, self.workload.turns):
            self.errors[f"not sent: {cause}"] += 1
            on_done()

    def _next_prompt(self, prompt: Prompt, answer: TimedAnswer) -> Prompt:
        message = self.target.prompts.draw(self.workload.turn_tokens)
        if isinstance(prompt, list):
            return [*prompt, *answer.token_ids, *map(int, message)]
        return " ".join(
            [prompt + self._glue(prompt, answer.text) + answer.text, *map(str, message)]
        )

    def _glue(self, prompt: str, answer: str) -> str:
        """Some servers drop an answer's leading space, and its first word would join the last."""
        assert self.target.tokenizer
        last = prompt[prompt.rfind(" ") :]
        alone, joined = (
            self.target.tokenizer.encode(text, add_special_tokens=False).ids
            for text in (last, last + answer[:64])
        )
        return "" if joined[: len(alone)] == alone else " "
