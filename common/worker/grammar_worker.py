"""Makes guides beside the engine loop, so that a slow grammar delays nobody else."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, repeat
from pathlib import Path

from llguidance import LLMatcher

from common.sampling.grammars import Grammars
from common.sampling.processors import Processors
from common.sampling.slow_masks import SlowMasks, compute_mask
from common.sampling.state import LogitsState
from common.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

SLOW_THREADS = 4
COMPILING_SECONDS = 1.0
"""Of CPU time, for the choices of one order. Further ones share the lexers of the first."""

Done = Callable[[str | None, float], None]
"""Takes what went wrong, if anything, and the time."""
Post = Callable[[Callable[[float], None]], None]
"""Has the engine loop make a call."""


class GrammarWorker:
    """It reads the tokenizer for grammars in the background, while the model loads."""

    def __init__(
        self, tokenizer_file: Path, vocab_size: int, processors: Processors, post: Post
    ) -> None:
        self._processors, self._post = processors, post
        self._aside = SlowMasks(wake=partial(post, lambda now: None))
        self._quick, self._slow = ThreadPoolExecutor(1), ThreadPoolExecutor(SLOW_THREADS)
        self._grammars = self._slow.submit(Grammars, tokenizer_file, vocab_size)

    def wait_until_ready(self) -> None:
        if error := self._grammars.exception():
            log.warning("grammars will be refused, since the tokenizer does not suit: %s", error)

    def make_logits_states(self, sequences: list[Sequence], done: Done) -> None:
        """Give guides to choices with the same tokens, then have the engine loop call `done`."""

        def work() -> None:
            problem = None
            try:
                self._make_states(sequences)
            except Exception as error:
                problem = str(error)
            self._post(partial(done, problem))

        sampling = sequences[0].sampling
        slow = sampling.grammar is not None or sampling.processors
        (self._slow if slow else self._quick).submit(work)

    def _make_states(self, sequences: list[Sequence]) -> None:
        grammars, first = None, None
        matchers: Iterator[LLMatcher | None] = repeat(None)
        sampling, split = sequences[0].sampling, sequences[0].prompt_length
        if sampling.grammar is not None:
            if error := self._grammars.exception():
                raise ValueError(f"grammars cannot be used with this model's tokenizer: {error}")
            grammars = self._grammars.result()
            matchers = _matchers(grammars, sampling.grammar, sequences[0].tokens[split:])
        for sequence in sequences:
            if sequence.ended:
                continue
            logits_state = sequence.logits_state = self._make_state(
                sequence, grammars, next(matchers)
            )
            if first:
                logits_state.mask, logits_state.aside_until = first.mask, first.aside_until
                logits_state.slow = first.slow
            elif logits_state.matcher:
                compute_mask(first := logits_state)

    def _make_state(
        self, sequence: Sequence, grammars: Grammars | None, matcher: LLMatcher | None
    ) -> LogitsState:
        sampling, split = sequence.sampling, sequence.prompt_length
        processes = [self._processors.make(wanted) for wanted in sampling.processors]
        prompt, output = sequence.tokens[:split], sequence.tokens[split:]
        return LogitsState(
            sampling, prompt, output, grammars, matcher, processes, self._aside.prepare
        )


def _matchers(grammars: Grammars, grammar: str, output: list[int]) -> Iterator[LLMatcher]:
    """As many as are wanted, at the end of `output`."""
    compiled: list[LLMatcher] = []
    deadline = time.thread_time() + COMPILING_SECONDS
    while not compiled or time.thread_time() < deadline:
        compiled.append(grammars.matcher(grammar, output))
        yield compiled[-1]
    yield from map(LLMatcher.deep_copy, cycle(compiled))
