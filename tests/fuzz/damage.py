"""Seeded damage to recordings, pasted text and binary files."""

import json
import lzma
import random
import re
from functools import cache

from catalogue import TESTS
from msgspec import inspect
from reports.report_runs import HOSTILE

from unstall import recording

RECORDINGS = sorted(TESTS.glob("recordings/*/*.xz"))
RECORD_TYPES = {kind.tag: kind for kind in inspect.type_info(recording.decoder.type).types}
INTEGERS = (
    0,
    0,
    1,
    1,
    2,
    3,
    -1,
    -9,
    86,
    300,
    10**6,
    10**9,
    10**11,
    2**40,
    -(2**40),
    2**63,
    -(2**63),
    10**400,
)
FLOATS = (0, 0, 1, -1, 0.001, 1e-320, 7.5, 1e5, 1e9, -1e9, 1e18, -1e18, 1e-29, 1e308, -1e308)
TEXTS = (
    "",
    " ",
    "\n",
    "\0",
    "x" * 5000,
    "(",
    "{}",
    "%s",
    "\\",
    "1.",
    "9" * 5000,
    "²",
    "sm_86",
    "12.4",
    HOSTILE,
)


@cache
def _lines(path):
    return lzma.decompress(path.read_bytes()).splitlines()


class Damage(random.Random):
    def _made(self, kind):
        """A value that the decoder accepts."""
        match kind:
            case inspect.IntType():
                return self.choice(self.choice([INTEGERS, self.pids]))
            case inspect.FloatType():
                return self.choice([self.choice(FLOATS), self.uniform(0, 12)])
            case inspect.StrType():
                return self.choice(self.choice([TEXTS, self.words]))
            case inspect.BoolType():
                return self.random() < 0.5
            case inspect.LiteralType():
                return self.choice(kind.values)
            case inspect.UnionType():
                return self._made(self.choice(kind.types))
            case inspect.TupleType():
                return [self._made(item) for item in kind.item_types]
            case inspect.CollectionType():
                return [self._made(kind.item_type) for _ in range(self.choice([0, 0, 1, 2]))]
            case inspect.DictType():
                return {
                    self._made(kind.key_type): self._made(kind.value_type) for _ in range(self.randrange(3))
                }
            case inspect.StructType():
                chosen = [field for field in kind.fields if field.required or self.random() < 0.5]
                made = {field.name: self._made(field.type) for field in chosen}
                return made | {"pid": self.choice(self.pids)} if "pid" in made else made

    def _changed(self, value, kind):
        if isinstance(kind, inspect.UnionType) and value:
            kind = kind.types[0]
        if isinstance(kind, inspect.StructType) and value:
            holders = [field for field in kind.fields if isinstance(value.get(field.name), (list, dict))]
            field = self.choice(self.choice([holders or kind.fields, kind.fields]))
            return value | {field.name: self._changed(value.get(field.name), field.type)}
        if isinstance(kind, inspect.CollectionType) and value and self.random() < 0.9:
            at = self.randrange(len(value))
            item = self._changed(value[at], kind.item_type)
            return [*value[:at], *self.choice([[item]] * 6 + [[], [item, value[at]]]), *value[at + 1 :]]
        return self._made(kind)

    def _once(self, records):
        tag = self.choice(sorted({record["type"] for record in records}))
        places = [at for at, record in enumerate(records) if record["type"] == tag]
        places = self.choice([places, [self.choice(places)], places[-1:]])
        way, seed = self.randrange(10), self.random()
        for at in reversed(places if way > 1 else []):
            self.seed(seed)  # so that all are changed alike
            changed = [self._changed(records[at], RECORD_TYPES[tag])]
            records[at : at + 1] = {2: records[at : at + 1] * (at == 0), 3: [records[at]] * 3}.get(
                way, changed
            )
        for _ in range(self.choice([1, 10, 40]) * (way == 0)):
            tag = self.choice(sorted(RECORD_TYPES))
            records.insert(self.randint(1, len(records)), {**self._made(RECORD_TYPES[tag]), "type": tag})
        if way == 1:
            records.insert(self.randint(1, len(records)), records.pop())

    def recording(self):
        header, *lines = _lines(self.choice(RECORDINGS))
        whole, records = b"\n".join(lines).decode(), [json.loads(line) for line in lines]
        self.pids = sorted({int(pid) for pid in re.findall(r'"pid":(\d+)', whole)})
        self.words = sorted(set(re.findall(r':"([^"\\]*)"', whole)))
        for _ in range(self.choice([1, 2, 4, 12])):
            self._once(records)
        data = b"\n".join([header, *(json.dumps(record).encode() for record in records), b""])
        return data[: self.randrange(len(data))] if self.random() < 0.1 else data

    def text(self, samples):
        pieces = re.split(r"(\d+|\s+|[^\w\s])", "\n".join(self.sample(samples, self.choice([1, 1, 2, 3]))))
        for _ in range(self.choice([1, 3, 10])):
            numbers = [at for at, piece in enumerate(pieces) if piece.isdigit()]
            at = self.choice(numbers) if numbers and self.random() < 0.5 else self.randrange(len(pieces))
            odd = [str(self.choice(INTEGERS)), self.choice(TEXTS), "", "1..2", "&#" + "9" * 5000]
            pieces[at] = self.choice([*odd, self.choice(pieces), "".join(pieces[at : at + 3])[:20] * 1000])
        return "".join(pieces)

    def binary(self, whole):
        data = bytearray(whole)
        for _ in range(self.choice([1, 2, 8])):
            width = self.choice([1, 2, 4, 8])
            at = self.randrange(len(data) // width) * width
            data[at : at + width] = (self.choice(INTEGERS) % 256**width).to_bytes(width, "little")
        return data[: self.randrange(len(data))] if self.random() < 0.1 else data
