"""Two business problems in their own units, and their exact solutions by backward induction."""

from functools import cache

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.stats import binom


class Battery(gym.Env):
    """Trade a day's electricity with a battery of 2,000 kWh. Each hour it rests, buys 500 kWh or sells 500 kWh.

    It sees the hour, the charge in kWh and the price in euros a MWh. The reward is in euros. A tenth of what it sells
    is lost.
    """

    CAPACITY, POWER, EFFICIENCY = 2000, 500, 0.9
    # The usual price in each hour, with a morning and an evening peak. The real one is off by one of SURPRISES.
    PRICES = (70, 60, 50, 45, 45, 60, 100, 150, 170, 140, 100, 70, 50, 45, 50, 70, 110, 170, 220, 210, 160, 120, 90, 75)
    SURPRISES = (-30, -20, -10, 0, 10, 20, 30)

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.float32([24, self.CAPACITY, 250]))
        self.action_space = spaces.Discrete(3)

    @classmethod
    def trade(cls, charge: int, price: float, action: int) -> tuple[int, float]:
        """The new charge, and the euros earned."""
        after = min(max(charge + (0, cls.POWER, -cls.POWER)[action], 0), cls.CAPACITY)
        return after, (charge - after) * price / 1000 * (cls.EFFICIENCY if after < charge else 1)

    def begin_hour(self, hour: int) -> np.ndarray:
        self.hour, self.price = hour, self.PRICES[hour % 24] + int(self.np_random.choice(self.SURPRISES))
        return np.float32([self.hour, self.charge, self.price])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.charge = 0
        return self.begin_hour(0), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.charge, euros = self.trade(self.charge, self.price, action)
        return self.begin_hour(self.hour + 1), euros, self.hour == 24, False, {}

    @classmethod
    def action_values(cls, hour: int, charge: int, price: float) -> list[float]:
        trades = (cls.trade(charge, price, action) for action in range(3))
        return [euros + cls.value(hour + 1, after) for after, euros in trades]

    @classmethod
    @cache
    def value(cls, hour: int, charge: int) -> float:
        """The most that the rest of the day can be expected to earn, before this hour's price is known."""
        if hour == 24:
            return 0.0
        return np.mean([max(cls.action_values(hour, charge, cls.PRICES[hour] + off)) for off in cls.SURPRISES])

    def best_action(self, observation: np.ndarray) -> int:
        return int(np.argmax(self.action_values(self.hour, self.charge, self.price)))


class Inventory(gym.Env):
    """Stock a shop for four weeks. Each morning it orders up to five pallets of 40 units, which come that night.

    It sees the days left, the weekday and the units in stock. The reward is the day's profit in dollars. Demand that
    finds no stock is lost, and so is whatever does not fit in the store.
    """

    DAYS, CAPACITY, PALLET, N_ORDERS = 28, 400, 40, 6
    PRICE, UNIT_COST, DELIVERY_COST, HOLDING_COST = 25, 12, 300, 1.5
    # Each of the day's visitors buys one unit with this chance.
    VISITORS, BUYING_CHANCE = (100, 100, 150, 200, 400, 500, 50), 0.2

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, np.float32([self.DAYS, 6, self.CAPACITY]))
        self.action_space = spaces.Discrete(self.N_ORDERS)

    @classmethod
    def trade(cls, stock: np.ndarray, pallets: np.ndarray, demand: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next morning's stock, and the day's profit. The arguments broadcast."""
        sold, ordered = np.minimum(stock, demand), pallets * cls.PALLET
        costs = cls.UNIT_COST * ordered + cls.DELIVERY_COST * (pallets > 0) + cls.HOLDING_COST * (stock - sold)
        return np.minimum(stock - sold + ordered, cls.CAPACITY), cls.PRICE * sold - costs

    def observe(self) -> np.ndarray:
        return np.float32([self.DAYS - self.day, self.day % 7, self.stock])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.day, self.stock = 0, self.PALLET
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        demand = self.np_random.binomial(self.VISITORS[self.day % 7], self.BUYING_CHANCE)
        self.stock, profit = self.trade(self.stock, action, demand)
        self.day += 1
        return self.observe(), float(profit), self.day == self.DAYS, False, {}

    @classmethod
    @cache
    def action_values(cls, day: int) -> np.ndarray:
        """The most profit to be expected from this day on, for each stock and order."""
        if day == cls.DAYS:
            return np.zeros((cls.CAPACITY + 1, cls.N_ORDERS))
        visitors = cls.VISITORS[day % 7]
        after, profit = cls.trade(*np.ogrid[: cls.CAPACITY + 1, : cls.N_ORDERS, : visitors + 1])
        chances = binom.pmf(np.arange(visitors + 1), visitors, cls.BUYING_CHANCE)
        return (profit + cls.action_values(day + 1).max(axis=1)[after]) @ chances

    def best_action(self, observation: np.ndarray) -> int:
        return int(self.action_values(self.day)[self.stock].argmax())
