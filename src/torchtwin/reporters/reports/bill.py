"""What a whole run comes to, for `plan` and `estimate --cluster`."""

from torchtwin.reporters.wording import cost, joined
from torchtwin.results import ClusterEstimateResult
from torchtwin.results.plan import PlannedLayout

PRICE_HINT = "To find the cheapest, give what an hour of each GPU costs: `--price NAME=COST`."


def days(count: float) -> str:
    if count >= 2:
        return f"{count:,.1f} days"
    return f"{count * 24:.3g} hours" if count * 24 >= 2 else f"{count * 24 * 60:.3g} minutes"


def abbreviated(count: float) -> str:
    for size, name in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= size:
            return f"{count / size:,.3g} {name}" if count < 1000 * size else f"{count / size:,.0f} {name}"
    return f"{count:,}"


def bill_facts(tokens: int | None, bill: PlannedLayout | ClusterEstimateResult) -> dict[str, str | None]:
    rate = bill.cost_per_billion_tokens
    facts = {"A billion tokens cost": None if rate is None else cost(rate)}
    if not tokens or bill.days is None or bill.gpu_hours is None:
        return facts
    whole = joined(
        days(bill.days),
        f"{amount(bill.gpu_hours)} GPU-hours",
        None if bill.energy_kwh is None else f"{amount(bill.energy_kwh)} kWh in the GPUs",
        "and `--price` gives its cost" if bill.cost is None else f"a cost of {cost(bill.cost)}",
    )
    return {f"{abbreviated(tokens)} tokens": whole, **facts}


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
