"""Finds a weight in the panels that were prepared from it, so that it can be written out again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from torch_modcache.executor.prepared import PreparedPart
from torch_modcache.native.packing import FEATURES_IN_PANEL, panel_width

_WORD = torch.int32


class PanelRows(NamedTuple):
    """It works only on views, since a temporary would leave plaintext where core dumps find it."""

    part: PreparedPart  # kept, so that a later plan shares these panels
    panels: torch.Tensor  # [panel, feature in the panel, word]
    first: int  # feature
    is_transposed: bool  # whether the weight has a column for each feature

    def fill(self, weight: torch.Tensor) -> None:
        for ours, theirs in self._pairs(weight):
            theirs.copy_(ours)

    def equals(self, weight: torch.Tensor) -> bool:
        return all(torch.equal(ours, theirs) for ours, theirs in self._pairs(weight))

    def _pairs(self, weight: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rows, width, done = _rows(weight, self.is_transposed), self.panels.shape[1], 0
        while done < len(rows):
            panel, start = divmod(self.first + done, width)
            if not start and (whole := (len(rows) - done) // width):
                yield self.panels[panel : panel + whole], rows[done : done + whole * width].unflatten(0, (whole, width))
                done += whole * width
            else:
                count = min(width - start, len(rows) - done)
                yield self.panels[panel, start : start + count], rows[done : done + count]
                done += count


def places_in(part: PreparedPart, weights: Sequence[torch.Tensor]) -> Iterator[tuple[int, PanelRows]]:
    """Where each of the part's weights lies if its layers were only joined and packed. `equals` must confirm that."""
    for tensor in filter(_may_be_panels, part.tensors):
        features, words = tensor.shape
        panels = tensor.view(_WORD).view(-1, words, panel_width()).transpose(1, 2)
        for is_transposed in (False, True):
            first = 0
            for position, weight in enumerate(weights):
                try:
                    count, length = _rows(weight, is_transposed).shape
                except (RuntimeError, IndexError):  # its rows are no runs of words
                    continue
                if length == words and first + count <= features:
                    yield position, PanelRows(part, panels, first, is_transposed)
                    first += count


def _may_be_panels(tensor: torch.Tensor) -> bool:
    is_matrix = tensor.ndim == 2 and tensor.numel() > 0 and tensor.is_contiguous()
    return is_matrix and tensor.itemsize == _WORD.itemsize and len(tensor) % FEATURES_IN_PANEL == 0


def _rows(weight: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    """As words, in which a NaN equals itself."""
    weight = weight.t() if is_transposed else weight
    return weight.view(weight.shape[0], -1).view(_WORD)
