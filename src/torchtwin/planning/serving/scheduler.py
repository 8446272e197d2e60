"""An engine's scheduler: continuous batching with chunked prefill, in a KV cache that can fill up."""

from collections import deque
from heapq import heappop, heappush

from torchtwin.planning.serving.engines import Engine
from torchtwin.planning.serving.memory import Footprint
from torchtwin.planning.serving.writer import Batch

_NOTHING = Batch()


class Request:
    __slots__ = ("computed", "fixed", "length", "number", "owed", "since")

    def __init__(self, number: int, prompt: int, cached: int, output: int, fixed: int) -> None:
        self.number, self.length, self.computed, self.owed = number, prompt, cached, output
        self.fixed = fixed
        """The bytes that it keeps beside those of each token."""
        self.since = 0
        """The decoding step at which it had that length, and owed that many tokens."""


class Scheduler:
    """Of one data-parallel rank, or of one of a pipeline's micro-batches. A decoding step costs it the same however
    many requests run."""

    def __init__(self, engine: Engine, memory: Footprint, max_batch: int, max_tokens: int) -> None:
        self._mixes, self._reserves, self._token = engine.mixes, engine.reserves, memory.token
        self._max_batch, self._max_tokens, self._free = max_batch, max_tokens, memory.cache
        self.waiting = deque[Request]()
        self.held = self.preemptions = 0
        self._decoding: dict[int, Request] = {}
        """In the order in which they started."""
        self._ends: list[tuple[int, int]] = []
        self._step = self._context = self._owed = 0
        self._chunks: list[tuple[Request, int]] = []
        self._decodes = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self.held += 1

    def schedule(self, admits: bool = True) -> Batch:
        """Running requests come first, and then those that wait, in order."""
        decoding, chunks, preempted = self._decoding, self._chunks, self.preemptions
        while len(decoding) * self._token > self._free and len(decoding) + len(chunks) > 1:
            self._preempt()
        budget = self._max_tokens - len(decoding) * self._mixes
        if chunks:  # What is left of the last batch's is at most the rest of one prompt.
            request = chunks[0][0]
            chunks[0] = request, max(min(request.length - request.computed, budget), 1)
            budget -= chunks[0][1]
        admits = (admits or not decoding) and preempted == self.preemptions
        while admits and self.waiting and budget > 0 and self._has_room(self.waiting[0]):
            request = self.waiting.popleft()
            self._free -= request.fixed + request.length * self._token
            self._owed += request.owed
            chunks.append((request, min(request.length - request.computed, budget)))
            budget -= chunks[-1][1]
        count = self._decodes = len(decoding) if self._mixes or not chunks else 0
        if not chunks:
            return Batch(count, self._context / count) if count else _NOTHING
        tokens = scores = 0.0
        for request, size in chunks:
            tokens += size
            scores += size * (request.computed + size / 2)
        mean = tokens / len(chunks)
        return Batch(
            count, count and self._context / count, len(chunks), mean, max(scores / tokens - mean / 2, 0)
        )

    def repeats(self, most: int) -> int:
        """How often the scheduled batch can run before anything but its context changes."""
        if len(self._chunks) > 1:
            return 1
        for request, size in self._chunks:
            most = min(most, (request.length - request.computed) // size)
        if self._decodes:
            most = min(most, self._ends[0][0] - self._step)
        if self._decodes * self._token and self._decodes + len(self._chunks) > 1:
            most = min(most, self._free // (self._decodes * self._token))
        return max(most, 1)

    def advance(self, steps: int, started: list[int], ended: list[int]) -> int:
        """Run it. Requests that get a first token or their last are added to the lists. It returns the new tokens."""
        made = self._decodes * steps
        if made:
            self._step += steps
            self._context += made
            self._owed -= made
            self._free -= made * self._token
        chunks, self._chunks = self._chunks, []
        for request, size in chunks:
            request.computed += size * steps
            if request.computed < request.length:
                self._chunks.append((request, 0))
                continue
            made += 1
            started.append(request.number)
            request.owed, request.since = request.owed - 1, self._step
            self._owed -= 1
            self._context += request.length
            self._decoding[request.number] = request
            heappush(self._ends, (self._step + request.owed, request.number))
        ends, decoding = self._ends, self._decoding
        while ends:
            end, number = ends[0]
            found = decoding.get(number)
            is_current = (
                found is not None and found.since + found.owed == end
            )  # and not from before a preemption
            if is_current and end > self._step:
                break
            heappop(ends)
            if found and is_current:
                self._release(self._stopped(found))
                self.held -= 1
                ended.append(number)
        return made

    def _has_room(self, request: Request) -> bool:
        running = len(self._decoding) + len(self._chunks)
        growth = max(self._reserves * (self._owed + request.owed), running)
        needed = request.fixed + (request.length + growth) * self._token
        return running < self._max_batch and (needed <= self._free or not running)

    def _stopped(self, request: Request) -> Request:
        del self._decoding[request.number]
        made = self._step - request.since
        request.length, request.owed = request.length + made, request.owed - made
        self._context -= request.length
        return request

    def _release(self, request: Request) -> None:
        self._free += request.fixed + request.length * self._token
        self._owed -= request.owed

    def _preempt(self) -> None:
        """The last to have started gives up its cache, and later computes all its tokens again."""
        is_decoding = not self._chunks
        request = (
            self._stopped(next(reversed(self._decoding.values()))) if is_decoding else self._chunks.pop()[0]
        )
        self._release(request)
        request.length, request.computed = (
            request.length + is_decoding,
            0,
        )  # Its newest token was not cached yet.
        self.waiting.appendleft(request)
        self.preemptions += 1
