"""A mean loss with its 95% interval."""

import math
from dataclasses import dataclass

_Z = 1.959964
_T_TABLE = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706, 6: 2.4469}


@dataclass
class MeanLoss:
    """A running mean loss. Each stretch is one observation, as neighbouring blocks are correlated."""

    stretches: int = 0
    nats: float = 0.0
    targets: int = 0
    _nats_squared: float = 0.0
    _nats_by_targets: float = 0.0
    _targets_squared: int = 0

    def add(self, nats: float, targets: int) -> None:
        self.stretches += 1
        self.nats += nats
        self.targets += targets
        self._nats_squared += nats * nats
        self._nats_by_targets += nats * targets
        self._targets_squared += targets * targets

    @property
    def mean(self) -> float:
        return self.nats / self.targets if self.targets else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval, clipped at zero because no loss is negative. NaN if the margin is NaN."""
        low, high = self.mean - self.margin, self.mean + self.margin
        return 0.0 if low < 0 else low, high

    @property
    def margin(self) -> float:
        """Half the interval's width, by the ratio estimator as stretches differ in size. NaN for just one."""
        if self.stretches < 2 or not self.targets:
            return math.nan
        mean, number = self.mean, self.stretches
        spread = self._nats_squared - 2 * mean * self._nats_by_targets + mean * mean * self._targets_squared
        return t_quantile(number - 1) * math.sqrt(max(spread, 0) * number / (number - 1)) / self.targets


def t_quantile(freedom: int) -> float:
    """Returns Student's t at 97.5%: from a table for few degrees of freedom, else by Fisher's expansion."""
    terms = [
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    ]
    return _T_TABLE.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
