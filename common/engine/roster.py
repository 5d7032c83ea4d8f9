"""The attempts that a worker holds, and what it tells their routers."""

from collections.abc import Callable

from common.engine.sequence import Sequence
from common.wire.messages import Cause, Failed, FinishReason, Logprobs, Message, Tokens


class Roster:
    def __init__(self, send: Callable[[bytes, Message], None]) -> None:
        self.send = send
        self.sequences: dict[int, Sequence] = {}
        self._tokens: dict[bytes, Tokens] = {}

    def emit(
        self, sequence: Sequence, token: int, logprobs: Logprobs | None
    ) -> FinishReason | None:
        """Queue the sequence's next token for its router. Returns why it is the last, if it is."""
        message = self._tokens.get(sequence.router)
        if message is None:
            message = self._tokens[sequence.router] = Tokens([], [], [], {}, {})
        if reason := sequence.ends_with(token):
            message.finished[len(message.tokens)] = reason
        if logprobs:
            message.logprobs[len(message.tokens)] = logprobs
        message.attempts.append(sequence.attempt)
        message.positions.append(sequence.generated)
        message.tokens.append(token)
        return reason

    def flush(self) -> None:
        """Send the queued tokens, in one message for each router."""
        for router, message in self._tokens.items():
            self.send(router, message)
        self._tokens.clear()

    def end(self, sequence: Sequence) -> None:
        del self.sequences[sequence.attempt]
        sequence.drop_pages()

    def report(self, sequence: Sequence, cause: Cause, detail: str) -> None:
        """Tell the router that this worker gives the attempt up."""
        self.flush()
        self.send(sequence.router, Failed(sequence.attempt, cause, detail))
