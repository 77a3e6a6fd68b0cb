"""Settings that are a sound start for data of a given kind and size."""

from typing import Any

from fedkeel.data.federation import Federation

_MOST_CLIENTS_A_ROUND = 20
_MOST_STEPS = 200


def starting_point(federation: Federation) -> dict[str, Any]:
    x, y = federation.train.examples.take(federation.train.rows[:1])
    fitted, rows = federation.preprocessing, len(federation.train.rows)
    model: dict[str, Any]
    local: dict[str, Any]
    adam = {"optimizer": "adam"}
    if fitted is not None and fitted.symbols:
        rounds = 30
        model = {"name": "lstm"}
        local = {"lr": 0.01, "batch_size": 8} | adam
    elif y.dim() == 3 and x.dim() == 4 and not y.is_floating_point():
        rounds, model = 20, {"name": "unet", "loss": "cross_entropy_dice"}
        local = {"lr": 0.005, "batch_size": 4, "steps": 10} | adam
    elif x.dim() == 4 and min(x.shape[2:]) >= 4:
        rounds = 30
        model = {"name": "cnn", "channels": [16, 32]}
        local = {"lr": 0.002, "batch_size": 16} | adam
    else:
        rounds, model = 50, {"name": "mlp", "hidden": [64]}
        local = {"lr": 0.01, "batch_size": 16, "clip": 5.0} if y.is_floating_point() else {"lr": 0.05, "batch_size": 16}
    if "steps" not in local:
        steps = rows / len(federation.ids) / local["batch_size"]
        local |= {"steps": _MOST_STEPS} if steps > _MOST_STEPS else {"epochs": 1}
    many = len(federation.ids) > 2 * _MOST_CLIENTS_A_ROUND
    clients = {"clients": {"per_round": _MOST_CLIENTS_A_ROUND}} if many else {}
    return {"rounds": rounds, "model": model, **clients, "local": local, "algorithm": {"name": "fedavg"}}
