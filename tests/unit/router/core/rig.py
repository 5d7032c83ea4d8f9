"""The router's core beside workers that say only what a test has them say."""

from random import Random

from baton.sim.stand_in import stand_in_info
from common.wire.info import Compatibility
from common.wire.messages import CacheChanges, Generate, Pong, Prefill, Sampling, Tokens
from common.wire.prefix import page_keys, root_key
from router.core.actions import Planned, Send
from router.core.dispatcher import Dispatcher, DispatchSettings
from router.core.sequence import ModelKey, RoutedSequence

PAGE = 16


def text(length, seed=0):
    return Random(seed).choices(range(1000), k=length)


def keys(tokens, salt="", page_size=PAGE, version="0"):
    return page_keys(tokens, page_size, root_key(version, salt))


class Rig:
    """Prefill workers are `p0`, `p1`, ... and decode workers `d0`, `d1`, ..."""

    def __init__(self, prefill=1, decode=1, info=None, **policy):
        self.core = Dispatcher(DispatchSettings(prefill_wait=0, **policy), Random(0), 0.0)
        self.workers = self.core.fleet.workers
        self.actions, self.serials, self.now = [], {}, 0.0
        self._joined = 0
        for name in [f"p{n}" for n in range(prefill)] + [f"d{n}" for n in range(decode)]:
            self.join(name, **info or {})

    def join(self, name, page_size=PAGE, version="0", pool=1_000_000, cache=True, **more):
        role = "prefill" if name[0] == "p" else "decode"
        layout = Compatibility(1, "", "m", version, "", "", "", page_size, 1)
        self._joined += 1
        fields = {
            "instance": self._joined,
            "advertise_host": name,
            "vocab_size": 1000,
            "max_model_len": 1_000_000,
            "kv_tokens_total": pool,
            "max_running_requests": 32,
            "compatibility": layout,
            "prefix_cache": cache,
        }
        info = stand_in_info(role, "m", page_size, **fields | {"text_digest": version} | more)
        self.core.join(name, info)
        self.serials[name] = 0
        self.pong(name)

    def receive(self, name, message):
        self.core.receive(name, message)
        self.act()

    def pong(self, name, state="ready", **fields):
        worker = self.workers[name]
        self.receive(name, Pong(worker.info.instance, state, list(worker.attempts), **fields))

    def wait(self, seconds):
        self.now += seconds
        self.core.tick(self.now)
        self.act()

    def cache(self, name, tokens, **space):
        self.serials[name] += 1
        self.receive(name, CacheChanges(self.serials[name], keys(tokens, **space), []))

    def submit(self, prompt, max_tokens=1000, n=1, salt="", version="0", **sampling):
        model = ModelKey("m", "m", version)
        sequence = RoutedSequence(model, prompt, max_tokens, Sampling(**sampling), cache_salt=salt)
        for choice in sequence.choices(n):
            self.core.submit(choice)
        self.act()
        return sequence

    def start(self, sequence):
        """Its workers compute the prompt and cache it, and the decode worker begins to stream."""
        for name in filter(None, self.where(sequence)):
            count = 1 if name[0] == "p" else 2
            self.receive(name, Tokens([sequence.current] * count, [0, 1][:count], [7] * count))
            self.cache(name, sequence.prompt)
        return sequence

    def cancel(self, sequence):
        self.core.end(sequence)
        self.act()

    def where(self, sequence):
        """The prefill and the decode worker that were sent its current attempt."""
        orders = self.orders(sequence)
        return tuple(orders[k].address if k in orders else None for k in (Prefill, Generate))

    def orders(self, sequence):
        sends = self.sent(Prefill | Generate)
        return {type(s.message): s for s in sends if s.message.job.attempt == sequence.current}

    def sent(self, kind):
        return [send for send in self.seen(Send) if isinstance(send.message, kind)]

    def seen(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    @property
    def routes(self):
        return [planned.route for planned in self.seen(Planned)]

    @property
    def streams(self):
        return sorted(len(w.attempts) for name, w in self.workers.items() if name[0] == "d")

    def act(self):
        self.actions += self.core.take_actions()
