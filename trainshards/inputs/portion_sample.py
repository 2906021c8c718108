"""What there is to know of a plan's portions without holding them all."""

from dataclasses import dataclass

from trainshards.inputs.plan import Plan, Portion

_MOST_SAMPLED = 256


@dataclass(frozen=True)
class PortionSample:
    """How many portions there are, and the sum of their sizes.

    `portions` has evenly spaced portions, the largest and the last, in order. If the portions are
    few, it has them all.
    """

    count: int
    size: int
    portions: list[Portion]

    @property
    def has_all(self) -> bool:
        """Whether the sample is all of the portions."""
        return len(self.portions) == self.count

    @property
    def largest_size(self) -> int:
        """The size of the largest portion."""
        return max((portion.size for portion in self.portions), default=0)


def sample_portions(plan: Plan) -> PortionSample:
    """Cuts the whole input, and so does any survey that is not done yet."""
    spaced: dict[int, Portion] = {}
    largest: dict[int, Portion] = {}
    last: dict[int, Portion] = {}
    count, size, largest_size, step = 0, 0, -1, 1
    for index, portion in enumerate(plan.portions()):
        count, size, last = index + 1, size + weight_of(portion), {index: portion}
        if portion.size > largest_size:
            largest, largest_size = last, portion.size
        if index % step == 0:
            spaced[index] = portion
        if len(spaced) > _MOST_SAMPLED:
            step *= 2
            spaced = {number: one for number, one in spaced.items() if number % step == 0}
    sampled = spaced | largest | last
    return PortionSample(count, size, [sampled[number] for number in sorted(sampled)])


def weight_of(portion: Portion) -> int:
    """Its size, except that an empty portion counts too."""
    return max(1, portion.size)
