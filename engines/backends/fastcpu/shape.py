"""A model's sizes, and where each of its packed matrices lies."""

from typing import NamedTuple

QKV, OUT, GATE_UP, DOWN = range(4)
"""A layer's matrices. The output head comes after the last layer's, where the next QKV would be."""


def padded(size: int) -> int:
    """Kernels work in blocks of 64, so sizes are padded with zeros."""
    return -(-size // 64) * 64


class Shape(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    true_hidden: int
    true_head: int
    hidden: int
    head: int
    inner: int
    vocab: int
    normed_head: int
    """The head's true size if queries and keys are normed, else 0."""

    def matrices(self) -> list[tuple[int, int]]:
        """(outputs, inputs) of each matrix, in the order in which a step reads them."""
        layer = [
            ((self.heads + 2 * self.key_heads) * self.head, self.hidden),
            (self.hidden, self.heads * self.head),
            (2 * self.inner, self.hidden),
            (self.hidden, self.inner),
        ]
        return [*layer * self.layers, (padded(self.vocab), self.hidden)]

    def layout(self) -> list[tuple[int, int, int, int, int]]:
        """(outputs, inputs, gains, columns, weights) of each matrix. The last three are offsets into the packed file.

        All the weights come first, back to back, so that fetching ahead runs on from one matrix into the next.
        """
        weights, small, table = 0, self.weight_bytes(), []
        for outputs, inputs in self.matrices():
            table.append((outputs, inputs, small, small + 4 * inputs, weights))
            weights, small = weights + outputs * inputs, small + 4 * inputs + 12 * outputs
        return table

    def weight_bytes(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices())
