"""Tensors keep their values on the way to and from a server."""

import pytest
import torch

from torch_modcache.serving import protocol
from torch_modcache.serving.json_answers import encode_answer


def round_trip(tensor, as_text=()):
    parts, headers = encode_answer(protocol.Message({"id": "1"}, {"x": tensor}), as_text)
    return protocol.decode(b"".join(parts), headers.get(protocol.HEADER_LENGTH), "outputs").tensors["x"]


@pytest.mark.parametrize("dtype", protocol.NAMES, ids=str)
def test_every_dtype_in_every_layout(dtype):
    table = torch.arange(12).view(3, 4).to(dtype)
    for tensor in (table, table.T, table[1:, ::2], table[1, 1], table[:0], table[1, 1].expand(2, 3)):
        for as_text in [()] if dtype.is_complex else [(), ["x"]]:
            received = round_trip(tensor, as_text)
            assert (received.dtype, received.shape, received.tolist()) == (dtype, tensor.shape, tensor.tolist())


def test_views_whose_sign_is_only_a_flag():
    conjugate = torch.tensor([1 + 2j, 3 - 4j], requires_grad=True).conj()
    assert round_trip(conjugate).tolist() == [1 - 2j, 3 + 4j]
    assert round_trip(conjugate.imag).tolist() == round_trip(conjugate.imag, ["x"]).tolist() == [-2, 4]


def test_any_byte_but_zero_is_true():
    received = round_trip(torch.tensor([0, 1, 2, 255], dtype=torch.uint8).view(torch.bool))
    assert received.view(torch.uint8).tolist() == [0, 1, 1, 1]
