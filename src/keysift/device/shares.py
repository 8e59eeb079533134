"""The host's side of shares.cuh."""

from typing import NamedTuple

from keysift.runtime.program import Struct
from keysift.sizes import ceil_div

# With room for the cost of starting on each unit.
MOST_STEPS = 1 << 30


class Balance(NamedTuple):
    shares: int
    start_cost: int  # of starting on a unit, in steps. At 0, a unit of no steps may fall in no share.
    least_steps: int = 1  # in a piece of a unit


def balance_struct(balance: Balance | None) -> Struct:
    return (0, 0, 0) if balance is None else (ceil_div(1 << 32, balance.shares), *balance[1:])
