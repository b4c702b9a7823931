"""Scores a fedavg run's model with PyTorch: score_in_pytorch.py RUN_DIR IDX_FOLDER"""

import gzip
import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, max_pool2d, relu


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 200), nn.Linear(200, 200), nn.Linear(200, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.fc3(relu(self.fc2(relu(self.fc1(images.flatten(1))))))


class Cnn(Mlp):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(256, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(
            max_pool2d(relu(self.conv2(max_pool2d(relu(self.conv1(images)), 2))), 2)
        )


def load_file(path: Path) -> dict[str, torch.Tensor]:
    """What safetensors.torch.load_file does for f32, so that PyTorch alone is enough."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, end = (start + offset for offset in entry["data_offsets"])
            tensors[name] = torch.frombuffer(data[first:end], dtype=torch.float32).view(
                entry["shape"]
            )
    return tensors


def read_idx(path: Path, header: int) -> torch.Tensor:
    return torch.frombuffer(
        bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header
    )


def main() -> None:
    run, folder = Path(sys.argv[1]), Path(sys.argv[2])
    kind = json.loads((run / "settings.json").read_text())["settings"]["model"]
    inputs = json.loads((run / "inputs.json").read_text())
    model = Cnn() if kind == "cnn" else Mlp()
    model.load_state_dict(load_file(run / "model.safetensors"))
    images = read_idx(folder / "t10k-images-idx3-ubyte.gz", 16).view(-1, *inputs["shape"])
    labels = read_idx(folder / "t10k-labels-idx1-ubyte.gz", 8).long()
    torch.set_num_threads(1)
    with torch.no_grad():
        logits = model(images / inputs["scaling"]["high"])
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    print(json.dumps({"accuracy": accuracy, "loss": cross_entropy(logits.double(), labels).item()}))


if __name__ == "__main__":
    main()
