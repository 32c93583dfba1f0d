"""Rows of tokens that read their prompts in pieces, and then make their further tokens in one batch."""

from collections.abc import Container

import torch

from torch_modcache.batching.row_caches import Cache, CacheLayout
from torch_modcache.generation.generator import Generator
from torch_modcache.generation.stepping import Steps


class Row:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.read = tokens, 0  # its cache has the first `read` of the tokens
        self.cache: Cache = {}  # while it is in a batch, that has it
        self.logits: torch.Tensor | None = None  # for the token after the last
        self.stays_alone = False

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read


class Reading:
    """That of one row's prompt."""

    def __init__(self, generator: Generator, row: Row) -> None:
        self._row, self._steps, self._device = row, Steps(generator.steps, [], row.cache), generator.device

    def read(self, count: int) -> None:
        row, stop = self._row, self._row.read + count
        tokens = torch.tensor([row.tokens[row.read : stop]], device=self._device)
        positions = torch.arange(row.read, stop, device=self._device)[None]
        logits = self._steps.logits(tokens, positions, tokens.new_ones(1, stop))
        row.read = stop
        if not row.unread:
            row.cache, row.logits = self._steps.cache, logits[0]


class Batch:
    """Its rows never change. For others, it is taken apart."""

    def __init__(self, generator: Generator, layout: CacheLayout, rows: list[Row]) -> None:
        self.rows, self._layout, self._device = rows, layout, generator.device
        self.wasted_steps = 0  # on rows that have ended
        cache = layout.joined([row.cache for row in rows])
        self._steps = Steps(generator.steps, ["mask"] if len(rows) > 1 else [], cache)
        lengths = torch.tensor([row.read for row in rows], device=self._device)
        longest = max(row.read for row in rows)
        self._mask = (torch.arange(longest, device=self._device) >= longest - lengths[:, None]).long()
        for row in rows:
            row.cache = {}

    def step(self, live: Container[Row]) -> None:
        """Reads the last token of each row that is `live`. If it raises, the rows are as they were."""
        tokens = torch.tensor([row.tokens[-1:] for row in self.rows], device=self._device)
        positions = torch.tensor([[row.read if row in live else 0] for row in self.rows], device=self._device)
        mask = torch.constant_pad_nd(self._mask, (0, 1), 1)
        for row, logits in zip(self.rows, self._steps.logits(tokens, positions, mask).unbind(), strict=True):
            if row in live:
                row.read, row.logits = row.read + 1, logits
            else:
                self.wasted_steps += 1
        self._mask = mask

    def cache_of(self, row: Row) -> Cache:
        return self._layout.row_of(self._steps.cache, self.rows.index(row), row.read)
