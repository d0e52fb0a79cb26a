"""Turns a run's hours into money, at the price of `check --price`."""

import math

from lmstream.base.errors import InputError


def check_price(price: float | None) -> None:
    if price is not None and not 0 <= price < math.inf:
        raise InputError(
            f"--price is {price:g}, which is no price", "give the price of one GPU for an hour: --price 2.5"
        )


def cost_of(seconds: float | None, gpus: int, price: float | None) -> float | None:
    """`price` is for one GPU and one hour, in any currency."""
    return None if seconds is None or price is None else seconds / 3600 * gpus * price


def describe_cost(cost: float) -> str:
    return f"{cost:,.2f}" if cost < 100 else f"{cost:,.0f}"
