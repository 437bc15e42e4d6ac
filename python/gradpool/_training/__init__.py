"""The optimizer wrappers for NumPy arrays, and the machinery that the PyTorch ones share with them.

A wrapper owns a `Job`, which joins the ranks into a `Team` and runs a strategy on the rank's
`Replica` of the model. A collective strategy exchanges gradients through a `GradientAverager`, and
a server strategy through a `ServerAccess`.
"""
