"""Where to cut a chat that has outgrown the context."""

from collections.abc import Iterator, Sequence

TURNS_PER_BLOCK = 8


def cuts(turn_sizes: Sequence[int], room: int) -> Iterator[int]:
    """How many of the oldest turns to leave out: the choices worth trying, the fewest first.

    Each new cut makes the model read the whole chat again, so turns go in blocks of at least half the room. The
    blocks are laid out from the chat's start, so a cut stays where it is as the chat grows. The last choice
    keeps only the newest turn.
    """
    left = sum(turn_sizes)
    size = turns = 0
    for cut, turn_size in enumerate(turn_sizes[:-1]):
        if (size >= room / 2 and turns >= TURNS_PER_BLOCK) or (turns and size + turn_size > room * 0.8):
            size = turns = 0
        if not turns and left <= room:
            yield cut
        size, turns, left = size + turn_size, turns + 1, left - turn_size
    yield len(turn_sizes) - 1
