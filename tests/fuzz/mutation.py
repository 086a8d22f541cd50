"""An input is several parts in one string of bytes. A part that is JSON is mostly mutated as JSON."""

import copy
import json

SEPARATOR = b"\n--part--\n"

ODD_VALUES = [
    None, True, False, -1, 0, 1, 2, 3, 2**31, 2**63, -(2**63), 10**400, 1.5, 1e308, float("nan"),
    [], {}, [[]], [0, 0], [[0, 0]], [2**40, 2**40],
    "", " ", "\0", "\ud800", "../x", "None", "True", "0", "1", "-1", "-7", "nan", "1e999", "9" * 19,
    "()", "(0, 0)", "(1,)", "(-1,)", "(-4, 0)", "(None, 2)", "(1, 1, 1, 1, 1, 1)", f"({2**40}, 1)",
    "16777216",
]  # fmt: skip


def join(*parts):
    return SEPARATOR.join(parts)


def split(data, count):
    """Exactly so many parts."""
    return [*data.split(SEPARATOR, count - 1), *[b""] * count][:count]


def mutate(data, random, mutate_bytes, words=()):
    """`words` are strings that mean something to the parser."""
    parts = data.split(SEPARATOR)
    index = random.randrange(len(parts))
    try:
        document = json.loads(parts[index])
        places = list(_places(document))
    except (ValueError, RecursionError):
        places = []
    if places and random.random() < 0.85:
        _change(places, random, words)
        parts[index] = json.dumps(document).encode()
    else:
        parts[index] = mutate_bytes(parts[index])
    return join(*parts)


def scramble(data, random):
    """Stands in for libFuzzer's mutations of bytes."""
    start, other = (random.randrange(len(data) + 1) for _ in range(2))
    new = random.choice([b"\0", b"\xff", b"\x7f", b"\x80", random.randbytes(1), data[other : other + 4]])
    return data[:start] + new + data[start + random.choice([len(new)] * 4 + [0, 7, len(data)]) :]


def _places(tree):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _places(tree[key])


def _change(places, random, words):
    (holder, key), (donor, donor_key) = random.choices(places, k=2)
    moved = copy.deepcopy(donor[donor_key])
    value = random.choice([moved, random.choice(words or [moved]), copy.deepcopy(random.choice(ODD_VALUES))])
    action = random.choice(["replace"] * 4 + ["delete", "add"])
    if action == "replace":
        holder[key] = value
    elif action == "delete":
        del holder[key]
    elif isinstance(holder, list):
        holder.insert(key, value)
    else:
        holder[str(random.choice([donor_key, *words[:1], random.choice(words or [key])]))] = value
