"""Rewrites flower_values.json, with what Flower's own functions make of some random models.

Flower pins other versions than the tests do, so run this in the environment of `make bench`.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np


def main() -> None:
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    import flwr
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server.strategy import FedYogi
    from flwr.server.strategy.aggregate import aggregate_median, aggregate_trimmed_avg

    random = np.random.default_rng(0)
    models = random.normal(size=(10, 4)).round(2)
    values: dict[str, Any] = {"flower": flwr.__version__, "models": models.tolist()}
    for count in (7, 10):
        results = [([model], weight) for weight, model in enumerate(models[:count], 1)]
        values[f"median of {count}"] = aggregate_median(results)[0].tolist()
        for fraction in (0.1, 0.3, 0.49):
            mean = aggregate_trimmed_avg(results, fraction)[0]
            values[f"trimmed mean {fraction} of {count}"] = mean.tolist()

    # Rounds of one model each. The later ones lie close, so that v falls as well as rises.
    current = np.zeros(4)
    strategy = FedYogi(initial_parameters=ndarrays_to_parameters([current]))
    for number, model in enumerate(models):
        sent = ndarrays_to_parameters([model * 0.5**number])
        reply = FitRes(Status(Code.OK, ""), sent, 1, {})
        [current] = parameters_to_ndarrays(strategy.aggregate_fit(number, [(None, reply)], [])[0])
    values["FedYogi"] = current.tolist()

    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
