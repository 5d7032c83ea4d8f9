"""Steps sized by time, on a simulated device whose costs the engine is not told."""

from itertools import pairwise
from random import Random

import pytest
from msgspec.structs import replace

from common.scheduler.prompt_order import MOST_PASSED_SECONDS
from common.wire.messages import Generate, Tokens
from common.wire.request_class import RequestClass
from decode_node.chunking import LEAST_CHUNK, Work
from tests.support.scheduler import Rig, job

TARGET = 0.04


def gpu(step):
    """About an 8B model's. Small steps are bound by reading the weights, which no line fits."""
    work = Work.of(step)
    attention = work.decode_context * 36e-9 + work.prompt_context * 1.6e-9
    return max(0.004, 0.001 + work.tokens * 22e-6) + attention


class Worker(Rig):
    def __init__(self, cost=gpu, itl=TARGET, **more):
        more = {"pages": 60_000, "rows": 256, "chunk": 8192, "max_model_len": 120_000} | more
        super().__init__(itl=itl, **more)
        self.cost, self.steps, self.times = cost, [], {}

    def ask(self, attempt, prompt, new):
        order = replace(job(attempt, 1, new), prompt=[1] * prompt)
        order = replace(order, request_class=RequestClass.of(1, prompt, new, False))
        self.receive(Generate(order, None))

    def serve(self, arrivals):
        """Each is a time, a prompt's length and an output's. Returns when their tokens came."""
        first, waiting = len(self.times), sorted(arrivals, reverse=True)
        while waiting or self.schedule() or self.launched:
            self.schedule()
            ends = self.scheduler.step_began + self.cost(self.launched[0]) if self.launched else 1e9
            if waiting and waiting[-1][0] < ends:
                at, prompt, new = waiting.pop()
                self.now, self.times[len(self.times)] = max(self.now, at), []
                self.ask(len(self.times) - 1, prompt, new)
                continue
            self.now, began = ends, self.scheduler.step_began
            self.steps.append((self.settle(), ends - began))
            for attempt in (attempt for tokens in self.seen(Tokens) for attempt in tokens.attempts):
                self.times[attempt].append(self.now)
            self.sent.clear()
        return [*self.times.values()][first:]

    def mixed_steps(self):
        return [(s, took) for s, took in self.steps if 0 < s.decodes < len(s.starts)]


def mixed(seed):
    random, at = Random(seed), 0.0
    prompts = random.sample([512] * 84 + [4096] * 30 + [16_384] * 6, 120)
    return [(at := at + random.expovariate(8), prompt, 200) for prompt in prompts]


def good_share(arrivals, times):
    def good(at, prompt, tokens):
        longest = max(later - sooner for sooner, later in pairwise(tokens))
        return tokens[0] - at <= 0.25 + prompt / 16_384 and longest <= 0.05

    return sum(good(*a[:2], its) for a, its in zip(arrivals, times, strict=True)) / len(times)


@pytest.mark.parametrize("seed", range(2))
def test_mixed_traffic_gets_prompt_first_tokens_and_no_stall(seed):
    noise, jitter = Random(seed), {}

    def noisy(step):
        return gpu(step) * jitter.setdefault(step, noise.uniform(0.95, 1.05))

    arrivals = mixed(seed)
    assert good_share(arrivals, Worker(noisy).serve(arrivals)) >= 0.9
    assert good_share(arrivals, Worker(noisy, itl=0).serve(arrivals)) < 0.5


def test_chunks_shrink_as_the_context_grows_and_use_the_time():
    worker = Worker()
    worker.serve([(0, 512, 2000), (0.1, 100_000, 1)])
    steps = worker.mixed_steps()
    assert max(took for _, took in steps) < 1.15 * TARGET
    assert sum(took for _, took in steps) / len(steps) > 0.7 * TARGET
    assert max(step.counts[-1] for step, _ in steps) > 4 * steps[-2][0].counts[-1]


def test_a_long_cached_context_does_not_surprise_a_worker_that_has_seen_only_short_ones():
    worker = Worker()
    worker.serve([(0, 128, 5)])
    worker.ask(9, 16, 100)
    step = worker.schedule()[-1]
    room = worker.scheduler.role._chunk_sizer.room(step, 100_000, 4000)
    assert room == LEAST_CHUNK


def test_with_nothing_streaming_prompts_run_at_full_size():
    worker = Worker()
    worker.serve([(0, 4096, 1)] * 9)
    assert [len(step.tokens) for step, _ in worker.steps] == [4096, 4096, 8192, 8192, 8192, 4096]


def test_prompts_keep_a_share_of_a_device_whose_streams_alone_miss_the_target():
    worker = Worker(lambda step: 0.06 + len(step.tokens) * 50e-6)
    worker.serve([(0, 300, 500), *((1 + n, 100 + 700 * n, 2) for n in range(8))])
    late = [(step.counts[-1], took) for step, took in worker.mixed_steps()[-6:-1]]
    assert all(tokens >= 256 and took < 0.1 for tokens, took in late)


def test_a_pause_of_the_host_does_not_shrink_later_chunks():
    paused = []

    def cost(step):
        if step.starts[-1] > 10_000 and step.counts[-1] > 1 and not paused:
            paused.append(step)
        return gpu(step) + 2 * (step in paused)

    worker = Worker(cost)
    worker.serve([(0, 512, 500), (0.1, 20_000, 1)])
    later = [took for step, took in worker.mixed_steps() if step.starts[-1] > 10_000]
    assert paused and min(later[:-1]) > TARGET / 2


def test_short_prompts_pass_a_long_one_for_a_bounded_time():
    worker = Worker(lambda step: 0.05, chunk=1000, itl=0)
    worker.serve([(0, 20_000, 1), *((0.001 + 0.025 * n, 500, 1) for n in range(300))])
    turns = [0.05 * at for at, (step, _) in enumerate(worker.steps) if step.counts[0] == 1000]
    later = [at for at in turns if at > 0.5]
    assert later[0] == pytest.approx(MOST_PASSED_SECONDS, abs=0.11)
    assert max(after - before for before, after in pairwise(later)) < 0.11
