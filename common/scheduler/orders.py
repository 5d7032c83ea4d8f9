"""From a router's order to its sequences, and what makes one impossible on this worker."""

from common.scheduler.policy import Rejected
from common.scheduler.requests import RequestTable
from common.scheduler.sequence import Sequence
from common.step import BatchLimits
from common.wire.messages import Generate, Prefill


def enroll(
    requests: RequestTable, order: Prefill | Generate, router: bytes, now: float
) -> Sequence:
    """Put the order's sequence and its forks on the roster."""
    sequence = requests.sequences[order.job.attempt] = Sequence(order.job, router, now)
    for fork in order.forks if isinstance(order, Generate) else ():
        if not requests.knows(fork.attempt):
            sequence.add_fork(order.job, fork)
            requests.sequences[fork.attempt] = sequence.forks[-1]
    return sequence


def check(
    sequence: Sequence, limits: BatchLimits, pool_tokens: int, can_process_logits: bool
) -> None:
    """Raise Rejected, or hold its family to the model's length."""
    length, biased = len(sequence.tokens), [token for token, _ in sequence.sampling.logit_bias]
    for field, tokens in ("the prompt", sequence.tokens), ("logit_bias", biased):
        if max(tokens, default=0) >= limits.vocab_size:
            raise Rejected(f"{field} has a token id beyond the vocabulary of {limits.vocab_size}")
    if sequence.sampling.processes_logits and not can_process_logits:
        raise Rejected("this engine applies no penalties, biases or grammars")
    if sequence.forks and sequence.generated:
        raise Rejected("only a prompt can be forked")
    if length >= limits.max_model_len:
        raise Rejected(f"{length} tokens leave no room within {limits.max_model_len}")
    if length > pool_tokens:
        raise Rejected(f"{length} tokens do not fit a KV pool of {pool_tokens}")
    if sequence.generated >= sequence.limit:
        raise Rejected("no token is left to generate")
    for member in sequence.with_forks:
        member.max_length = min(member.max_length, limits.max_model_len)
