"""Loads a PyTorch checkpoint and runs it as a stream, chunk by chunk. Needs PyTorch."""

import pathlib
import tempfile
from typing import Any

import jax
import numpy as np
import torch

import jax_seqops as so

FEATURES, HIDDEN, TAPS, CHUNK = 16, 64, 5, 20


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = torch.nn.Conv1d(FEATURES, HIDDEN, TAPS)
        self.lstm = torch.nn.LSTM(HIDDEN, HIDDEN, num_layers=2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        causal = torch.nn.functional.pad(x.mT, (TAPS - 1, 0))
        return self.lstm(self.conv(causal).relu().mT)[0]


def load(path: pathlib.Path) -> dict[str, Any]:
    """From an Encoder's state dict, which may be nested or have been saved by `DataParallel`."""
    saved = torch.load(path, map_location="cpu")
    saved = saved.get("state_dict", saved.get("model_state_dict", saved))
    checkpoint = {key.removeprefix("module."): value for key, value in saved.items()}
    if missing := sorted({"conv.weight", "conv.bias"} - checkpoint.keys()):
        raise ValueError(f"{path} has no {missing}; expected them among {sorted(checkpoint)}")
    return {
        "kernel": checkpoint["conv.weight"].detach().float().numpy().T,  # to [K, C_in, C_out]
        "bias": checkpoint["conv.bias"].detach().float().numpy(),
        "lstm": so.interop.from_torch(checkpoint, "lstm"),
    }


@jax.jit
def step(weights: dict[str, Any], chunk: jax.Array, state: tuple) -> tuple[jax.Array, tuple]:
    x, past = so.causal_conv1d(
        chunk, weights["kernel"], weights["bias"], state[0], activation="relu"
    )
    y, memory = so.lstm(weights["lstm"], x, state[1])
    return y, (past, memory)


def main() -> None:
    torch.manual_seed(0)
    model, signal = Encoder(), torch.randn(2, 10 * CHUNK, FEATURES)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "encoder.pt")
        torch.save({"epoch": 0, "state_dict": model.state_dict()}, path)
        weights = jax.device_put(load(path))

    state, outputs = (None, None), []
    for chunk in signal.split(CHUNK, dim=1):
        y, state = step(weights, chunk.numpy(), state)
        outputs.append(y)
    difference = abs(np.concatenate(outputs, axis=1) - model(signal).detach().numpy()).max()
    print(f"{len(outputs)} chunks differ from PyTorch's single call by at most {difference:.1e}")


if __name__ == "__main__":
    main()
