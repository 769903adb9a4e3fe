"""Virtual time: coroutines sleep, and a seeded scheduler wakes them in order."""

import heapq
import random
import types
from itertools import count


@types.coroutine
def sleep(seconds):
    yield seconds


class Process:
    """A group of coroutines that can be paused or killed together, between any two of their steps."""

    alive = True
    paused_until = 0.0


class Clock:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self._due = []
        self._serials = count()

    @property
    def ms(self):
        return int(self.now * 1000)

    def spawn(self, process, coroutine, after=0.0):
        heapq.heappush(self._due, (self.now + after, next(self._serials), process, coroutine))

    def run_until(self, end):
        while self._due and self._due[0][0] <= end:
            self.now, _, process, coroutine = heapq.heappop(self._due)
            if not process.alive:
                coroutine.close()
            elif process.paused_until > self.now:
                self.spawn(process, coroutine, process.paused_until - self.now + self.random.random() / 50)
            else:
                try:
                    self.spawn(process, coroutine, coroutine.send(None))
                except StopIteration:
                    continue
        self.now = end

    def close(self):
        for *_, coroutine in self._due:
            coroutine.close()
