"""The PyTorch training loops that ocljax is measured beside, each in its fastest arrangement."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import peft
import torch
import torchvision
import transformers

from ocljax.models.image.vision import IMAGENET_MEAN, IMAGENET_SD

CORES = torch.get_num_threads()
TRIAL_SECONDS = 2  # With less, noise can pick a slower arrangement.


@dataclass(frozen=True)
class Setup:
    x: np.ndarray
    y: np.ndarray
    batch_size: int
    device: str
    precision: str


@dataclass(frozen=True)
class Peer:
    """A training loop. `step` takes one batch's row numbers."""

    setup: Setup
    step: Callable[[np.ndarray], None]
    threads: int = CORES

    def __call__(self, rows: np.ndarray) -> None:
        torch.set_num_threads(self.threads)
        for batch in rows.reshape(-1, self.setup.batch_size):
            self.step(batch)
        if self.setup.device == "cuda":
            torch.cuda.synchronize()


def fastest(peers: dict[str, Peer], rows: np.ndarray, trials: int) -> tuple[str, Peer]:
    """The quickest of `peers`, at its best number of threads."""

    def best_time(candidate: tuple[str, Peer]) -> float:
        times: list[float] = []
        while len(times) < trials or sum(times) < TRIAL_SECONDS:
            start = time.perf_counter()
            candidate[1](rows)
            times.append(time.perf_counter() - start)
        return min(times)

    candidates = []
    for label, peer in peers.items():
        peer(rows)
        counts = {CORES, max(CORES // 2, 1)} if peer.setup.device == "cpu" else {CORES}
        candidates += [
            (f"{label}, threads={n}", dataclasses.replace(peer, threads=n)) for n in sorted(counts)
        ]
    return min(candidates, key=best_time)


def stepper(
    setup: Setup,
    forward: Callable[[np.ndarray], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    clip: float | None = None,
) -> Callable[[np.ndarray], None]:
    y = torch.as_tensor(setup.y, device=setup.device)
    # ocljax's float32 is not TF32, so neither is PyTorch's.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True

    def step(rows: np.ndarray) -> None:
        optimizer.zero_grad()
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(forward(rows), y[rows[0] : rows[-1] + 1])
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
        optimizer.step()

    return step


def image_peers(
    setup: Setup, architecture: str, classes: int, rows: np.ndarray, with_compiled: bool
) -> dict[str, Peer]:
    """Eager in the quicker memory format, and compiled."""
    x = torch.as_tensor(setup.x, device=setup.device).permute(0, 3, 1, 2)
    mean, sd = (
        255 * torch.tensor(values, device=setup.device)[:, None, None]
        for values in (IMAGENET_MEAN, IMAGENET_SD)
    )

    def peer(layout: torch.memory_format, compiled: bool) -> Peer:
        model = torchvision.models.get_model(architecture, num_classes=classes)
        model = model.to(setup.device, memory_format=layout)
        call = torch.compile(model) if compiled else model

        def forward(rows: np.ndarray) -> torch.Tensor:
            return call(((x[rows[0] : rows[-1] + 1] - mean) / sd).contiguous(memory_format=layout))

        optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
        return Peer(setup, stepper(setup, forward, optimizer))

    layouts = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}
    chosen = [fastest({name: peer(layout, False) for name, layout in layouts.items()}, rows, 2)]
    if with_compiled:
        chosen.append(fastest({"compiled": peer(torch.channels_last, True)}, rows, 1))
    return dict(chosen)


def text_peers(
    setup: Setup, weights: str, rows: np.ndarray, lora: int | None = None
) -> dict[str, Peer]:
    """With fused attention, on batches of like length that are padded to their longest text."""
    ids = torch.as_tensor(setup.x, device=setup.device).long()
    lengths = (setup.x != 0).sum(1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        weights, num_labels=2, attn_implementation="sdpa"
    )
    if lora:
        adapters = peft.LoraConfig(
            task_type="SEQ_CLS", r=lora, lora_alpha=lora, target_modules=["q_lin", "v_lin"]
        )
        model = peft.get_peft_model(model, adapters)
    model = model.to(setup.device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, weight_decay=0.01, fused=True)

    def peer(call: Callable) -> Peer:
        def forward(rows: np.ndarray) -> torch.Tensor:
            batch = ids[rows[0] : rows[-1] + 1, : lengths[rows].max()]
            return call(input_ids=batch, attention_mask=batch != 0).logits

        return Peer(setup, stepper(setup, forward, optimizer, clip=1.0))

    peers = [fastest({"sorted by length": peer(model)}, rows, 1)]
    if setup.device == "cuda":
        compiled = peer(torch.compile(model, dynamic=True))
        peers.append(fastest({"sorted by length, compiled": compiled}, rows, 1))
    return dict(peers)
