"""What the prefix cache would save a job, for `--dry-run`. Its memory is the same for any file."""

from collections import Counter, OrderedDict, deque

MOST_PAGES = 1 << 16  # rows that share a long prefix are neighbours, so this forgets little


class PrefixCounts:
    """Is given the rows in the order in which they would run."""

    def __init__(self, page_size: int, max_seqs: int, cache_tokens: int | None) -> None:
        self._page_size, self._max_seqs = page_size, max_seqs
        self._most_pages = cache_tokens // page_size if cache_tokens else MOST_PAGES
        self._cached = OrderedDict[int, None]()  # pages' hashes, the least recently used first
        self._running = deque[tuple[list[int], int]]()  # a sequence's pages, and its other tokens
        self._holders, self._own_tokens = Counter[int](), 0
        self.cached_tokens = 0
        self.peak_tokens = 0  # that so many neighbours hold at once, with shared pages counted once

    def add(self, prompt: list[int], tokens: int, samples: int, adapter: int = 0) -> None:
        """tokens: that a sample holds at most. A row that can share nothing gives no prompt."""
        pages, page, size = [], adapter, self._page_size
        for end in range(size, len(prompt), size):  # the last token is always computed
            pages.append(page := hash((page, *prompt[end - size : end])))
        self.cached_tokens += size * sum(page in self._cached for page in pages)
        for page in reversed(pages):  # a prefix outlives its continuations
            self._cached[page] = None
            self._cached.move_to_end(page)
        while len(self._cached) > min(self._most_pages, MOST_PAGES):
            self._cached.popitem(last=False)
        held = pages[: tokens // size]  # layers with a window hold fewer
        for _ in range(samples):
            self._run(held, tokens - size * len(held))

    def _run(self, pages: list[int], own_tokens: int) -> None:
        if len(self._running) == self._max_seqs:
            ended, its_tokens = self._running.popleft()
            self._own_tokens -= its_tokens
            for page in ended:
                self._holders[page] -= 1
                if not self._holders[page]:
                    del self._holders[page]
        self._running.append((pages, own_tokens))
        self._holders.update(pages)
        self._own_tokens += own_tokens
        held = self._own_tokens + self._page_size * len(self._holders)
        self.peak_tokens = max(self.peak_tokens, held)
