"""A debate's verdict in one sentence."""

from xbottleneck.debate.results import Debate, transcript_of


def reason(debate: Debate) -> str:
    return transcript_of(debate).reason()
