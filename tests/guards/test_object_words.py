import sys
from collections import OrderedDict
from types import CellType, SimpleNamespace

import pytest

from torch_modcache.guards.object_words import words_in


class Owner:
    pass


class Other:
    pass


CHANGES = {
    "a value": lambda one: one.table.update(key=2),
    "a list": lambda one: one.empties[0].append(1),
    "a set": lambda one: one.empties[1].add(1),
    "an ordered dict": lambda one: one.empties[2].update(key=1),
    "code": lambda one: setattr(one.function, "__code__", (lambda: 1).__code__),
    "defaults": lambda one: setattr(one.function, "__defaults__", (1,)),
    "keywords' defaults": lambda one: setattr(one.function, "__kwdefaults__", {"key": 1}),
    "a cell": lambda one: setattr(one.cell, "cell_contents", 2),
    "a class": lambda one: setattr(one.owner, "__class__", Other),
    "an instance's dict": lambda one: setattr(one.owner, "__dict__", {}),
}


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="its dicts have no reliable version, so guards read no words")
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_shows(change):
    one = SimpleNamespace(table={"key": 1}, empties=[[], {1}, OrderedDict()], function=lambda: 0, cell=CellType(1))
    one.owner = Owner()
    one.attributes = vars(one.owner)  # which guards keep alive too
    one.empties[1].remove(1)
    words = words_in([one.table], one.empties, [one.function], [one.cell], [one.owner, one])
    assert words.are(before := words.read())
    CHANGES[change](one)
    assert not words.are(before)
