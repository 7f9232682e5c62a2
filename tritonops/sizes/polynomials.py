"""Polynomials with integer coefficients, in a normal form: equal polynomials are equal tuples."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

Monomial = tuple[int, ...]  # the numbers of its variables, sorted, and repeated for a power
Term = tuple[Monomial, int]  # with its coefficient, which is never 0
Polynomial = tuple[Term, ...]  # sorted


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def variable(number: int) -> Polynomial:
    return (((number,), 1),)


def is_constant(polynomial: Polynomial) -> bool:
    return not any(monomial for monomial, _ in polynomial)


def collected(terms: Iterable[Term]) -> Polynomial:
    """The sum of these terms."""
    coefficients = dict[Monomial, int]()
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return tuple(sorted(term for term in coefficients.items() if term[1]))


def negated(polynomial: Polynomial) -> Polynomial:
    return tuple((monomial, -coefficient) for monomial, coefficient in polynomial)


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected(a + b)


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected(a + negated(b))


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


@functools.lru_cache(maxsize=4096)
def common_factor(polynomial: Polynomial) -> Term:
    """The largest term that divides all its terms. It must not be zero."""
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in polynomial))
    return tuple(sorted(shared.elements())), math.gcd(*(c for _, c in polynomial))


@functools.lru_cache(maxsize=4096)
def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division. None if that leaves a remainder."""
    divisor_monomial, divisor_coefficient = _leading_term(divisor)
    quotient: Polynomial = ()
    while dividend:
        monomial, coefficient = _leading_term(dividend)
        rest = tuple((Counter(monomial) - Counter(divisor_monomial)).elements())
        if len(rest) + len(divisor_monomial) != len(monomial) or coefficient % divisor_coefficient:
            return None
        term = ((rest, coefficient // divisor_coefficient),)
        quotient = add(quotient, term)
        dividend = subtract(dividend, multiply(term, divisor))
    return quotient


def _leading_term(polynomial: Polynomial) -> Term:
    return max(polynomial, key=lambda term: (len(term[0]), term[0]))


def substituted(polynomial: Polynomial, replacements: Mapping[int, Polynomial]) -> Polynomial:
    if not any(n in replacements for monomial, _ in polynomial for n in monomial):
        return polynomial
    terms = list[Term]()
    for monomial, coefficient in polynomial:
        factors = (replacements.get(n, variable(n)) for n in monomial)
        terms += functools.reduce(multiply, factors, constant(coefficient))
    return collected(terms)


def solutions(polynomial: Polynomial) -> dict[int, Polynomial]:
    """Where it is zero, what each variable equals that can be solved for with no division."""
    counts = Counter(n for monomial, _ in polynomial for n in monomial)
    found = dict[int, Polynomial]()
    for monomial, coefficient in polynomial:
        if len(monomial) == 1 and counts[monomial[0]] == 1 and abs(coefficient) == 1:
            rest = tuple(term for term in polynomial if term[0] != monomial)
            found[monomial[0]] = negated(rest) if coefficient == 1 else rest
    return found


def evaluate(polynomial: Polynomial, value_of: Callable[[int], int]) -> int:
    """It only adds and multiplies, so the values may be `Size`s."""
    terms = (math.prod(map(value_of, monomial)) * c for monomial, c in polynomial)
    return functools.reduce(operator.add, terms, 0)
