"""Blank pages, kept as runs, since a run of neighbouring pages is transferred as one block."""

from bisect import bisect_left
from heapq import nlargest


class Runs:
    def __init__(self, total: int) -> None:
        self.count = total
        self.runs = [(0, total)]
        """Each is (first page, one past the last). In order, and never touching."""

    def take(self, count: int) -> list[int]:
        """The lowest run that is long enough, or else the longest runs."""
        self.count -= count
        pages: list[int] = []
        whole = next((run for run in self.runs if run[1] - run[0] >= count), None)
        for start, end in [whole] if whole else sorted(self.runs, key=lambda run: run[0] - run[1]):
            stop = min(end, start + count - len(pages))
            pages += range(start, stop)
            self._shrink(bisect_left(self.runs, (start, end)), stop, end)
            if len(pages) == count:
                break
        return pages

    def pages_in(self, runs: int) -> int:
        """The most that so many runs can give."""
        return sum(nlargest(runs, (end - start for start, end in self.runs)))

    def take_highest(self) -> int:
        """So that single pages do not break up the low runs."""
        self.count -= 1
        start, end = self.runs[-1]
        self._shrink(len(self.runs) - 1, start, end - 1)
        return end - 1

    def add(self, pages: list[int]) -> None:
        self.count += len(pages)
        ordered, first = sorted(pages), 0
        for index, page in enumerate(ordered, 1):
            if index == len(ordered) or ordered[index] != page + 1:
                self._insert(ordered[first], page + 1)
                first = index

    def _shrink(self, index: int, start: int, end: int) -> None:
        self.runs[index : index + 1] = [(start, end)] if start < end else []

    def _insert(self, start: int, end: int) -> None:
        low = high = bisect_left(self.runs, (start, end))
        if low and self.runs[low - 1][1] == start:
            low -= 1
            start = self.runs[low][0]
        if high < len(self.runs) and self.runs[high][0] == end:
            end = self.runs[high][1]
            high += 1
        self.runs[low:high] = [(start, end)]
