"""The optimisers' update rules."""

import numpy as np

from pycnn.dtypes import Array
from pycnn.problems import Settings, Update
from pycnn.problems.optimiser import MOMENTS, Rule
from pycnn.reference.registry import Values, reference_for


def _step(
    rule: Rule, settings: Settings, grad: Array, param: Array, steps: Array, **old: Array
) -> Values:
    rate, decay, beta1, beta2, eps = settings
    new = {"steps": steps + 1}
    if rule == "adamw":
        param = param * (1 - rate * decay)
    elif decay:
        grad = grad + decay * param
    if rule in ("momentum", "nesterov"):
        new["m"] = beta1 * old["m"] + (1 - beta2 if steps else 1) * grad
        grad = grad + beta1 * new["m"] if rule == "nesterov" else new["m"]
    if rule in ("adam", "adamw"):
        new["m"] = beta1 * old["m"] + (1 - beta1) * grad
        new["v"] = beta2 * old["v"] + (1 - beta2) * grad**2
        m, v = new["m"] / (1 - beta1 ** new["steps"]), new["v"] / (1 - beta2 ** new["steps"])
        grad = m / (np.sqrt(v) + eps)
    return new | {"param": param - rate * grad}


@reference_for(Update)
def update(problem: Update, settings: Array, **values: Array) -> Values:
    overflowed = problem.guarded and not np.isfinite(values["guard"])
    if overflowed or (problem.checked and values["fault"][0]):
        return {each.name: values[each.name] for each in problem.inputs if each.access == "update"}
    results: Values = {}
    for i in range(len(problem.sizes)):
        names = ("grad", "param", "steps", *MOMENTS[problem.rule])
        new = _step(
            problem.rule, Settings(*settings), **{name: values[f"{name}{i}"] for name in names}
        )
        results |= {f"{name}{i}": value for name, value in new.items()}
    return results | {f"weight_copy{i}": results[f"param{i}"] for i in problem.copied}
