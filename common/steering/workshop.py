"""Makes guides beside the engine loop, so that a slow grammar delays nobody else."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common.engine.sequence import Sequence
from common.steering.grammars import Grammars
from common.steering.guide import Guide
from common.steering.processors import Processors

log = logging.getLogger(__name__)

SLOW_THREADS = 4

Done = Callable[[str | None, float], None]
"""Takes what went wrong, if anything, and the time."""


class Workshop:
    """It reads the tokenizer for grammars in the background, while the model loads."""

    def __init__(self, tokenizer_file: Path, vocab_size: int, processors: Processors) -> None:
        self._processors = processors
        self._quick, self._slow = ThreadPoolExecutor(1), ThreadPoolExecutor(SLOW_THREADS)
        self._grammars = self._slow.submit(Grammars, tokenizer_file, vocab_size)

    def wait_until_ready(self) -> None:
        if error := self._grammars.exception():
            log.warning("grammars will be refused, since the tokenizer does not suit: %s", error)

    def equip(
        self, post: Callable[[Callable[[float], None]], None], sequences: list[Sequence], done: Done
    ) -> None:
        """Give each sequence its guide, then `post` the call of `done` to the engine loop."""

        def work() -> None:
            problem = None
            try:
                for sequence in sequences:
                    if not sequence.ended:
                        sequence.guide = self._guide(sequence)
            except Exception as error:
                problem = str(error)
            post(partial(done, problem))

        sampling = sequences[0].sampling
        slow = sampling.grammar is not None or sampling.processors
        (self._slow if slow else self._quick).submit(work)

    def _guide(self, sequence: Sequence) -> Guide:
        sampling, split, grammars = sequence.sampling, sequence.prompt_length, None
        if sampling.grammar is not None:
            if error := self._grammars.exception():
                raise ValueError(f"grammars cannot be used with this model's tokenizer: {error}")
            grammars = self._grammars.result()
        processes = [self._processors.make(wanted) for wanted in sampling.processors]
        prompt, output = sequence.tokens[:split], sequence.tokens[split:]
        return Guide(sampling, prompt, output, grammars, processes)
