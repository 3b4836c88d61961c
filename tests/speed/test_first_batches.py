"""What the probe reads from a loader's first batches and from its dataset's code."""

import pytest
import torch

from unstall.probe.hooks import first_batches


@pytest.mark.parametrize("padding", [0, 4999])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_found_on_either_side(side, padding):
    rows = [torch.arange(1, length + 1) for length in (3, 20, 8)]
    rows = [torch.cat([row, torch.tensor([102])]) for row in (*rows, torch.arange(1, 64))]  # an end token
    batch = torch.nn.utils.rnn.pad_sequence(rows, True, padding, side)

    assert first_batches.sequence_lengths(batch) == (64, [4, 21, 9, 64])


def test_rows_that_only_share_a_first_and_a_last_token_have_no_padding():
    batch = torch.arange(4 * 64).reshape(4, 64) + 200
    batch[:, 0], batch[:, -1] = 101, 102

    length, lengths = first_batches.sequence_lengths(batch)

    assert min(lengths) >= length - 1


@pytest.mark.parametrize(
    ("method", "ignores"),
    [
        (lambda self, index: self.rows[index], False),
        (lambda self, index: [column[index] for column in self.columns], False),
        (lambda self, *indices: self.rows[indices], False),
        (lambda self, _index: next(self.stream), True),
    ],
)
def test_a_dataset_is_a_stream_if_it_never_reads_its_index(method, ignores):
    assert first_batches._ignores_index(method.__code__) is ignores
