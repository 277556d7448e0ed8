"""What the poptorch front end adds to the native API, on BERT-base at sequence length 128.

python benchmarks/poptorch_overhead.py
"""

import time

import torch
import transformers

import ipusim
import poptorch

WARM_GOAL = 1.2
FIRST_GOAL = 1.5


def timed(function):
    started = time.process_time()
    result = function()
    return time.process_time() - started, result


def native_compile(model, tokens):
    exported = torch.onnx.export(model, (tokens,), dynamo=True, verbose=False)
    executable = ipusim.compile(exported.model_proto)
    executable.profile()  # poptorch needs it too, to know whether the model fits.
    return executable


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return poptorch.identity_loss(self.model(tokens).pooler_output, "mean")


def fastest(*functions, rounds):
    """The functions take turns, so that a busy machine slows them alike."""
    return map(min, zip(*([timed(function)[0] for function in functions] for _ in range(rounds)), strict=True))


def training_seconds(model, tokens):
    """A step and a new learning rate through poptorch, and a native run of the same executable."""
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1e-5)  # With state, float BERT would not fit on one chip.
    wrapped = poptorch.trainingModel(WithLoss(model.train()), optimizer=optimizer)
    wrapped(tokens)
    native = wrapped._compiled.executable
    return fastest(
        lambda: (wrapped(tokens), wrapped.setOptimizer(optimizer)),
        lambda: native.run({"tokens": tokens.numpy()}),
        rounds=5,
    )


def main():
    # Both paths first handle a tiny model, so that neither pays for the other's imports.
    native_compile(torch.nn.Linear(2, 2).eval(), torch.ones(1, 2))
    poptorch.inferenceModel(torch.nn.Linear(2, 2))(torch.ones(1, 2))

    model = transformers.BertModel(transformers.BertConfig()).eval()
    tokens = torch.randint(1000, (1, 128))
    wrapped = poptorch.inferenceModel(model)
    first_seconds, _ = timed(lambda: wrapped(tokens))
    native_seconds, executable = timed(lambda: native_compile(model, tokens))
    inputs = dict.fromkeys(executable.inputs, tokens.numpy())
    executable.run(inputs)
    warm_seconds, run_seconds = fastest(lambda: wrapped(tokens), lambda: executable.run(inputs), rounds=7)
    step_seconds, native_step_seconds = training_seconds(model, tokens)

    for name, own, against, other, goal in (
        ("first call", first_seconds, "torch's export and the native compile", native_seconds, FIRST_GOAL),
        ("warm call", warm_seconds, "the native run", run_seconds, WARM_GOAL),
        ("training step", step_seconds, "the native run", native_step_seconds, WARM_GOAL),
    ):
        print(f"{name}: {own:.2f} s, {own / other:.2f}x {against} ({other:.2f} s); the goal is at most {goal}x")


if __name__ == "__main__":
    main()
