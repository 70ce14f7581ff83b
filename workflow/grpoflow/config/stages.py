"""How a setting declares the stages whose results it changes. `store/spec.py` makes each stage's key from that."""

from dataclasses import dataclass
from enum import Flag, auto

from pydantic import JsonValue


class Affects(Flag):
    """Goes into a setting's `Annotated`, or into `AFFECTS` for a block whose settings are all alike."""

    #: It changes only how or where the work is done, as a budget, a timeout or a path does.
    NOTHING = 0
    PREPARE = auto()
    TRAIN = auto()
    SAMPLE = auto()
    SCORE = auto()
    REPORT = auto()
    #: The setting names a file or a model. A spec then holds a digest of that content, and not the name.
    BY_CONTENT = auto()


NOTHING, PREPARE, TRAIN, SAMPLE = Affects.NOTHING, Affects.PREPARE, Affects.TRAIN, Affects.SAMPLE
SCORE, REPORT, BY_CONTENT = Affects.SCORE, Affects.REPORT, Affects.BY_CONTENT
#: What changes the completions, in training and in evaluation.
SAMPLING = TRAIN | SAMPLE
#: What changes the scores of given completions, in training and in evaluation.
SCORING = TRAIN | SCORE
EVERY_STAGE = PREPARE | TRAIN | SAMPLE | SCORE


@dataclass(frozen=True)
class Before:
    """Marks a setting that is newer than some stored results, with the value that they had without it.

    A spec leaves the setting out at that value, so adding it changes no key, whatever its default is.
    """

    value: JsonValue
