"""The example with the commonest bug: position i holds the logprob of token i + 1."""

from examples.grpo import parse_options, train
from examples.policy import Policy
from gateway.client import Client


class ShiftedPolicy(Policy):
    def logprobs(self, samples):
        return super().logprobs(samples).roll(-1, dims=1)

    def descend(self, loss):
        raise AssertionError("the shifted logprobs reached the optimizer")


if __name__ == "__main__":
    options = parse_options()
    with Client(options.pane) as pane:
        train(pane, ShiftedPolicy(options.model, options.learning_rate, options.dtype), options)
