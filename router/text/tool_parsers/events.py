"""The parts into which a model's output is sorted."""

from dataclasses import dataclass


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class CallBegun:
    index: int
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """The next piece of the JSON of the latest call's arguments."""

    index: int
    text: str


Event = Content | Reasoning | CallBegun | Arguments
