"""Stretches of real text with numbers hidden in them, and the questions that ask for those."""

import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Encode = Callable[[str], list[int]]

JUDGED = 256  # the last tokens of a sample, which hide nothing
TASKS = {"one_key": "one key", "among_keys": "one among several", "several_values": "several values"}

# Each is the only thing of its kind in a sample.
_LONE_KEYS = (
    "pass key",
    "door code",
    "lottery ticket",
    "ship's registration",
    "museum's inventory",
    "parcel's tracking",
)
_NAMES = (
    "amber badger cedar dolphin ember falcon glacier harbor iris juniper kestrel lantern meadow nutmeg orchid pebble"
)
_SIMILAR_KEYS, _SHARED_KEYS, _VALUES_OF_EACH = 12, 2, 3


class Hidden(NamedTuple):
    tokens: list[int]  # of the number, as the answer has it
    depth: float  # from 0 at the start of the sample to 1 at its end


class Question(NamedTuple):
    task: str
    text: str
    reply: list[int]  # the right one
    values: dict[int, Hidden]  # by where each starts in `reply`


class Sample(NamedTuple):
    tokens: list[int]
    questions: list[Question]


class _Fact(NamedTuple):
    task: str
    statement: str  # with a place for one number
    question: str
    reply: str  # up to the first number
    values: int = 1


def default_texts(characters: int) -> dict[str, str]:
    """Prose and code that every installation has."""
    from pydoc_data.topics import topics

    code = ""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(code) < characters:
            code += path.read_text(encoding="utf-8")
    return {"Python's manual": "\n\n".join(dict.fromkeys(topics.values())), "Python's library": code}


def numerals_of(tokenizer: Any) -> set[int]:
    """The tokens that are digits, with or without a space."""
    candidates = [token for piece, token in tokenizer.get_vocab().items() if piece[-1:].isdigit()]
    return {token for token in candidates if tokenizer.decode([token]).strip().isdigit()}


def _facts(numbers: random.Random) -> list[_Fact]:
    def single(task: str, key: str) -> _Fact:
        return _Fact(task, f"The {key} is {{}}.", f"What is the {key}?", f"The {key} is")

    def shared(name: str) -> _Fact:
        keys = f"lucky numbers of team {name}"
        statement = f"One of the {keys} is {{}}."
        return _Fact("several_values", statement, f"What are all the {keys}?", f"The {keys} are", _VALUES_OF_EACH)

    names = numbers.sample(_NAMES.split(), _SIMILAR_KEYS + _SHARED_KEYS)
    return [
        *(single("one_key", f"{key} number") for key in _LONE_KEYS),
        *(single("among_keys", f"secret number of project {name}") for name in names[:_SIMILAR_KEYS]),
        *map(shared, names[_SIMILAR_KEYS:]),
    ]


def _question(fact: _Fact, hidden: list[tuple[float, int]], encode: Encode, numerals: set[int]) -> Question:
    """A tokenizer may join a number with the space before it, so the reply is encoded whole."""
    reply, values = fact.reply, dict[int, Hidden]()
    for depth, number in hidden:
        reply += "," * bool(values)
        start = len(encode(reply))
        reply += f" {number}"
        start += encode(reply)[start] not in numerals  # a space with a token of its own
        values[start] = Hidden(encode(reply)[start:], depth)
    return Question(fact.task, fact.question, encode(reply), values)


def make_sample(text: list[int], encode: Encode, numerals: set[int], seed: str) -> Sample:
    """As many tokens as `text` has. Each task's numbers are spread over all depths."""
    numbers = random.Random(seed)
    facts, depths = _facts(numbers), {}
    for task in TASKS:
        count = sum(fact.values for fact in facts if fact.task == task)
        depths[task] = [(part + numbers.random()) / count for part in numbers.sample(range(count), count)]
    questions, needles = [], []
    for fact in facts:
        hidden = sorted((depths[fact.task].pop(), numbers.randrange(10**6, 10**7)) for _ in range(fact.values))
        questions.append(_question(fact, hidden, encode, numerals))
        needles += [(depth, encode(f"\n\n{fact.statement.format(number)}\n\n")) for depth, number in hidden]

    room = len(text) - JUDGED - sum(len(needle) for _, needle in needles)
    if room < JUDGED:
        raise ValueError(f"--tokens is too small by {JUDGED - room}, for the hidden numbers and some text around them")
    tokens = text[: room + JUDGED]
    for depth, needle in sorted(needles, reverse=True):
        tokens[int(depth * room) : int(depth * room)] = needle
    return Sample(tokens, questions)
