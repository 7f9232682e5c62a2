"""The pickles in tests/stored name these."""


def axpy(a, x, y):
    return a * x + y


def gated(x, y):
    return x.sigmoid() * y
