"""Trains a small CNN on scikit-learn's handwritten digits, through PopTorch.

python examples/train_digits.py [--epochs N] [--checkpoint FILE]

With a checkpoint, the script can be stopped at any moment. Run again, it ends with the very same weights.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

import poptorch

EPOCHS = 5


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
        )
        self.loss = nn.CrossEntropyLoss()

    def forward(self, images: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        """PopTorch finds the loss in `forward`, and runs the backward pass itself."""
        scores = self.layers(images)
        return scores.argmax(1) if labels is None else self.loss(scores, labels)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """The training images, and the fifth that is held out."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    parts = [torch.from_numpy(part) for part in train_test_split(images, labels, test_size=0.2, random_state=0)]
    return TensorDataset(*parts[0::2]), TensorDataset(*parts[1::2])


def save(state: dict[str, Any], path: Path) -> None:
    """The old checkpoint stays until the new one is whole."""
    unfinished = path.with_name(f"{path.name}.part")
    torch.save(state, unfinished)
    unfinished.replace(path)


def train(epochs: int = EPOCHS, checkpoint: Path | None = None) -> tuple[Classifier, float]:
    """The trained model, and its accuracy on the held-out images."""
    training_set, held_out = digits()
    options = poptorch.Options().deviceIterations(4).randomSeed(0)
    loader = poptorch.DataLoader(options, training_set, batch_size=32, shuffle=True)
    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    on_ipu = poptorch.trainingModel(model, options, optimizer)
    on_ipu.compile(*next(iter(loader)))

    parts: dict[str, Any] = {"model": on_ipu, "optimizer": optimizer, "scheduler": scheduler}
    if checkpoint and checkpoint.exists():
        state = torch.load(checkpoint, weights_only=True)  # Tensors and plain data only: no code is run.
        for name, part in parts.items():
            part.load_state_dict(state[name])
        on_ipu.rng_state = state["dropout"]

    for epoch in range(scheduler.last_epoch + 1, epochs + 1):
        torch.manual_seed(epoch)  # The order of the images.
        losses = torch.stack([on_ipu(images, labels) for images, labels in loader])
        scheduler.step()
        on_ipu.setOptimizer(optimizer)
        simulated_seconds = len(loader) * on_ipu.getProfile().seconds
        print(f"epoch {epoch}: loss {losses.mean():.3f}, {simulated_seconds * 1e3:.2f} ms on the IPU")
        if checkpoint:
            save({name: part.state_dict() for name, part in parts.items()} | {"dropout": on_ipu.rng_state}, checkpoint)

    images, labels = held_out.tensors
    accuracy = (poptorch.inferenceModel(model.eval())(images) == labels).float().mean().item()
    print(f"{accuracy:.1%} of {len(labels)} held-out images are right")
    return model, accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save each epoch to it")
    train(**vars(parser.parse_args()))
