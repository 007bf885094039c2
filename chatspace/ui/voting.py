"""What a pair of replies, and a vote on it, change in a chat."""

from collections.abc import Sequence

from chatspace.engines import ChatspaceError, InvalidRequest, Job, TooLarge
from chatspace.ui import blind
from chatspace.ui.ballots import Ballots
from chatspace.ui.progress import Progress

VOTED_BEFORE = "These replies had a vote already, and that one stands."
TOO_LONG = "This chat is too long for a vote to be saved. Start a new one to vote."


def vote(ballots: Ballots | None, progress: Progress) -> None:
    """A vote in the arena, or a choice in Compare, which is made whether or not it can be saved."""
    chat, action, address = progress.asked.chat, progress.asked.action, progress.visitor.address
    state = ballots.state(list(map(chat.node, chat.compared))) if ballots else None
    if action.do == "vote":
        if not (ballots and action.choice and state in ("blind", "gone")):
            raise InvalidRequest("There is nothing to vote on here.")
        ballot = ballots.cast(chat.compared, action.choice, address)
        blind.reveal(chat, ballot.replies, ballot.vote.vote)
        progress.error = None if ballot.vote.vote == action.choice else VOTED_BEFORE
    elif action.do == "keep" and ballots and state == "sighted" and action.node in chat.compared:
        try:
            ballots.cast(chat.compared, "a" if action.node == chat.compared[0] else "b", address)
        except ChatspaceError as error:
            progress.error = f"Your choice wasn't saved for the demo's owner. {error}"


def settle(ballots: Ballots | None, progress: Progress, jobs: Sequence[Job], saves_choices: bool) -> None:
    """Two whole replies can be voted on. Others can't, and so need no masks."""
    chat, replies = progress.asked.chat, [writing.node for writing in progress.writing]
    with progress.lock:
        for writing in progress.writing:
            writing.update_node()
        is_pair = len(replies) == 2 and all(reply.ended in ("stop", "length") for reply in replies)
        if ballots and is_pair and (progress.masks or saves_choices):
            try:
                ballots.add(chat.compared, replies, jobs, progress.visitor.address, blind=bool(progress.masks))
            except TooLarge:
                is_pair = False
                if progress.masks:
                    progress.error = TOO_LONG
        for mask, writing in zip(progress.masks, progress.writing, strict=False):
            blind.show([mask], [blind.words_of(writing.reply)])  # Stop may have come before all of it was shown
            mask.ended = writing.node.ended
        if progress.masks and not is_pair:
            blind.reveal(chat, replies)
            questions = [node for node in progress.changed if node.role == "user"]
            progress.masks, progress.changed = [], [*questions, *map(chat.node, chat.compared)]
