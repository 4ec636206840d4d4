"""Puts the parts of several plans into one."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from covey.core.plan import Plan
from covey.core.slots.part import Incompatible

Choices = Mapping[str, Any]  # arguments of a Plan

_ADDED_UP = ("rules", "stages")


def departures(plan: Plan, base: Plan) -> Choices:
    slots = (field.name for field in fields(Plan))
    return {slot: getattr(plan, slot) for slot in slots if getattr(plan, slot) != getattr(base, slot)}


def joined(first: Choices, second: Choices) -> Choices:
    """Rules and stages add up. Any other slot holds one part."""
    result = {**first, **second}
    for slot in (slot for slot in first if slot in second):
        if slot in _ADDED_UP:
            result[slot] = (*first[slot], *(part for part in second[slot] if part not in first[slot]))
            by_name: dict[str, object] = {}
            for part in result[slot]:
                if (other := by_name.setdefault(part.name, part)) is not part:
                    raise Incompatible(other, part, "A plan has each rule or stage once. Choose one of them.")
        elif first[slot] != second[slot]:
            raise Incompatible(first[slot], second[slot], f"A plan has one {slot}. Choose one of them.")
    return result
