"""How long an answer may grow, so that one request cannot take the router's memory."""

from dataclasses import dataclass

from router.api.http.errors import ApiError
from router.api.prompts import Prompt

MAX_KEPT_TOKENS = 4_000_000
MAX_KEPT_LOGPROBS = 1_000_000
"""Each alternative counts as one, like the token's own."""
MAX_STREAMED_TOKENS = 16_000_000
"""Their ids stay in the router, for another worker to continue from."""


@dataclass(frozen=True, slots=True)
class Room:
    tokens: int
    """Over all choices."""
    limit: str
    remedy: str

    @classmethod
    def of(cls, prompts: list[Prompt], keeps_output: bool) -> "Room":
        alternatives = prompts[0].request.alternatives()
        remedy = "stream it as a chat or a completion, or ask for fewer choices"
        if not keeps_output:
            limit = f"{MAX_STREAMED_TOKENS} tokens"
            room = cls(MAX_STREAMED_TOKENS, limit, "ask for fewer choices or tokens")
        elif alternatives is None:
            room = cls(MAX_KEPT_TOKENS, f"{MAX_KEPT_TOKENS} tokens", f"{remedy} or tokens")
        else:
            limit = f"{MAX_KEPT_LOGPROBS} logprobs, at {1 + alternatives} for each token"
            tokens = MAX_KEPT_LOGPROBS // (1 + alternatives)
            room = cls(tokens, limit, f"{remedy}, tokens or top logprobs")
        return room

    def check(self, prompts: list[Prompt]) -> None:
        """Refuse only what is sure not to fit: most answers end long before their token limit."""
        if sum(_least_tokens(prompt) * prompt.choice_count for prompt in prompts) > self.tokens:
            raise self.error()

    def error(self) -> ApiError:
        message = f"the answer would have more than {self.limit}: {self.remedy}"
        return ApiError(400, message, code="answer_too_large")


def _least_tokens(prompt: Prompt) -> int:
    request, sequence = prompt.request, prompt.sequence
    if prompt.grammar:
        return 0
    may_stop = sequence.sampling.stop_token_ids or request.stop_strings
    return sequence.sampling.min_tokens if may_stop else sequence.max_new_tokens
