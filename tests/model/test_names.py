import contextlib
import random

import pytest

from nb_ddp.model.names import usage


def reads(source):
    return usage(compile(source, "<test>", "exec")).reads


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1; x", ""),
        ("x += 1", "x"),
        ("if c: x = 1\nx", "c x"),
        ("for x in y: x", "y"),
        ("for x in y: pass\nx", "x y"),
        ("try: x = f()\nexcept E: x", "f E x"),
        ("with c as x: f()\nx", "c f"),
        ("with c: x = f()\nx", "c f x"),
        ("f'{a:{b}}'", "a b"),
        ("[a for i in b if c]", "a b c"),
        ("@d\ndef f(p=q): return lambda: p + r", "d q r"),
        ("class C(B):\n  k = k\n  def m(self): return k, z", "B k z __name__"),
        ("del x", "x"),
    ],
)
def test_reads(source, expected):
    assert reads(source) == set(expected.split())


def random_block(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b = rng.choices("abcd", k=2)
        simple = [f"{a} = 1", f"{a} = {b}", f"{a} += 1", "coin() or 1 / 0", f"[{b} for _ in '.']"]
        if depth == 0 or rng.random() < 0.5:
            lines.append(rng.choice(simple))
            continue
        heads = [["if coin():", "else:"], [f"for {a} in range(coin()):"], ["while coin():"]]
        heads += [["try:", "except ZeroDivisionError:"], ["try:", "finally:"]]
        heads += [[f"with forgiving() as {a}:"]]
        for head in rng.choice(heads):
            lines += [head, *(f"    {line}" for line in random_block(rng, depth - 1))]
    return lines


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(ZeroDivisionError):
        yield 1


def test_a_random_program_needs_no_name_beyond_its_reads():
    rng = random.Random(0)
    helpers = {"coin": lambda: rng.random() < 0.5, "forgiving": forgiving}
    withheld = 0
    for _ in range(400):
        source = "\n".join(random_block(rng, 3))
        given = reads(source) & set("abcd")
        withheld += 4 - len(given)
        for _ in range(5):
            with contextlib.suppress(ZeroDivisionError):
                exec(source, dict.fromkeys(given, 0) | helpers)
    assert withheld > 400
