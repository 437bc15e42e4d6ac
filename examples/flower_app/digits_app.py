"""A plain Flower app, but for its strategy. Run it with `flwr run examples/flower_app`.

The nodes train a linear classifier on their shares of the digits.
"""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from sklearn.datasets import load_digits

import gradpool as gp
import gradpool.flower

client_app = ClientApp()
server_app = ServerApp()


def share(context, held_out):
    """This node's images and labels. Every fifth is kept for evaluation."""
    images, labels = load_digits(return_X_y=True)
    rows = np.arange(len(labels))
    rows = rows[context.node_config["partition-id"] :: context.node_config["num-partitions"]]
    rows = rows[(np.arange(len(rows)) % 5 == 0) == held_out]
    return (images[rows] / 16).astype(np.float32), labels[rows]


@client_app.train()
def train(message, context):
    images, labels = share(context, held_out=False)
    weights, bias = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(20):
        odds = np.exp(images @ weights + bias)
        errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
        weights -= 0.5 * images.T @ errors / len(labels)
        bias -= 0.5 * errors.mean(axis=0)
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord([weights, bias]), "metrics": metrics})
    return Message(content, reply_to=message)


@client_app.evaluate()
def evaluate(message, context):
    images, labels = share(context, held_out=True)
    weights, bias = message.content["arrays"].to_numpy_ndarrays()
    accuracy = float(np.mean((images @ weights + bias).argmax(axis=1) == labels))
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(labels)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    # In place of FedMedian():
    server = gp.ParameterServer(gp.AveragingStrategy.median(), expected_updates_per_round="all")
    strategy = gradpool.flower.Strategy(server)

    initial = ArrayRecord([np.zeros((64, 10), np.float32), np.zeros(10, np.float32)])
    result = strategy.start(grid, initial, num_rounds=5)
    print(f"accuracy {result.evaluate_metrics_clientapp[5]['accuracy']:.1%}")
