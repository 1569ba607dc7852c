"""Sizes that only the run decides, as polynomials in a normal form: those that compare equal always are."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class _Unknown:
    """A named size, or `numerator // divisor`, whose name then spells that out."""

    name: str
    numerator: Any = None
    divisor: int = 1


_Product = tuple[_Unknown, ...]


@dataclass(frozen=True)
class Formula:
    """A sum of products of unknown sizes, the highest first. Arithmetic gives an int once none is left."""

    terms: tuple[tuple[_Product, int], ...]

    @classmethod
    def named(cls, name: str) -> "Formula":
        return cls((((_Unknown(name),), 1),))

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _sum((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: int) -> "Size":
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> "Size":
        whole = _sum((product, n // divisor) for product, n in self.terms)
        rest = self - whole * divisor
        if isinstance(rest, int):
            return whole
        common = math.gcd(divisor, *(n for product, n in rest.terms if product))
        if common > 1:
            return whole + (rest // common) // (divisor // common)
        match [term for term in rest.terms if term[0]]:
            case [((inner,), 1)] if inner.numerator is not None:  # Two roundings down are one.
                added = dict(rest.terms).get((), 0) * inner.divisor
                return whole + (inner.numerator + added) // (inner.divisor * divisor)
        return whole + Formula((((_Unknown(f"{rest.terms} // {divisor}", rest, divisor),), 1),))

    @property
    def grows(self) -> bool:
        """Tells that it rises with each unknown size, and so is positive but for the smallest ones."""
        return all(n > 0 for product, n in self.terms if product)

    @property
    def is_positive(self) -> bool:
        """Tells that it is so even where the unknown sizes are zero."""
        return self.grows and dict(self.terms).get((), 0) > 0


Size = int | Formula


def quotient(size: Size, divisor: Size) -> Size | None:
    """Divides exactly, or returns None."""
    if divisor == 0:
        return None
    (factors, scale), *_ = _terms(divisor)
    result: Size = 0
    while size != 0:
        (product, n), *_ = _terms(size)
        if n % scale or not Counter(factors) <= Counter(product):
            return None
        term = _sum([(tuple(sorted((Counter(product) - Counter(factors)).elements())), n // scale)])
        result, size = result + term, size - term * divisor
    return result


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def names(size: Size) -> set[str]:
    """The named sizes that it depends on."""
    if not isinstance(size, Formula):
        return set()
    unknowns = [unknown for factors, _ in _terms(size) for unknown in factors]
    return set().union(*(names(each.numerator) if each.numerator else {each.name} for each in unknowns))


def substitute(size: Size, values: Mapping[str, int]) -> int:
    """Its value once each named size has one."""

    def value(unknown: _Unknown) -> int:
        if unknown.numerator is None:
            return values[unknown.name]
        return substitute(unknown.numerator, values) // unknown.divisor

    return sum(n * math.prod(map(value, factors)) for factors, n in _terms(size))


def _terms(size: Any) -> tuple[tuple[_Product, int], ...]:
    if isinstance(size, Formula):
        return size.terms
    if size != int(size):
        raise ValueError("a size is a whole number")
    return (((), int(size)),)


def _sum(terms: Iterable[tuple[_Product, int]]) -> Size:
    totals: dict[_Product, int] = {}
    for factors, n in terms:
        totals[factors] = totals.get(factors, 0) + n
    kept = sorted(((factors, n) for factors, n in totals.items() if n), key=lambda t: (len(t[0]), t[0]))
    return Formula(tuple(kept[::-1])) if kept and kept[-1][0] else totals.get((), 0)
