"""Time a site's record-level step, with its padding and exact noise, against the modes of Opacus."""

import argparse
import multiprocessing
import os
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from benchmarks.common import measure_min_time, print_table
from secagg.dp import Clock, RecordLevel
from secagg.dp.mechanisms.padding import plan_calls
from secagg.fl import Site, SitePolicy, Task
from secagg.fl.client.untimed_records import UntimedRecords
from secagg.fl.config.sections import LocalTraining
from secagg.fl.model_state import ModelState
from secagg.fl.rounds.train import Context, RoundConfig
from secagg.fl.shared_model import SharedModel

SAMPLING_RATE = 0.05
STEP_COUNT = 1000
NOISE_MULTIPLIER = 1.5
TOKEN_COUNT = 24
REPEAT_SECONDS = 4  # a longer step runs once
OPACUS_MODES = ("ghost", "hooks", "ew")
MAX_OPACUS_GRADIENT_VALUES = {"cpu": 1 << 28, "cuda": 1 << 32}  # larger batches are split, as its manual advises


class TextClassifier(nn.Module):
    """DistilBERT with LoRA and random weights. An input stacks the token ids and the attention mask."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
        self.model = get_peft_model(DistilBertForSequenceClassification(DistilBertConfig()), lora)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=inputs[:, 0], attention_mask=inputs[:, 1]).logits


class NonWaitingClock(Clock):
    def wait_until(self, *arguments: object) -> None:
        """Only the CPU time is measured."""


def create_cnn(count: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.Conv2d(1, 16, 8, 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Conv2d(16, 32, 4, 2), nn.Tanh()]
    head = [nn.MaxPool2d(2, 1), nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)]
    return nn.Sequential(*layers, *head), torch.randn(count, 1, 28, 28)


def create_mlp(count: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.Linear(784, 1650), nn.ReLU(), nn.Linear(1650, 1650), nn.ReLU(), nn.Linear(1650, 10)]
    return nn.Sequential(*layers), torch.randn(count, 784)


def create_resnet(count: int) -> tuple[nn.Module, torch.Tensor]:
    """ResNet-18 without in-place operations, which the hooks of Opacus reject."""
    from torchvision.models.resnet import BasicBlock, ResNet

    class Block(BasicBlock):
        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            outputs = self.bn2(self.conv2(self.bn1(self.conv1(inputs)).relu()))
            return (outputs + (self.downsample(inputs) if self.downsample else inputs)).relu()

    model = ResNet(Block, [2, 2, 2, 2], num_classes=10, norm_layer=partial(nn.GroupNorm, 32))
    model.relu = nn.ReLU()
    return model, torch.randn(count, 3, 32, 32)


def create_text_classifier(count: int) -> tuple[nn.Module, torch.Tensor]:
    masks = torch.arange(TOKEN_COUNT) < torch.randint(4, TOKEN_COUNT + 1, (count, 1))
    return TextClassifier(), torch.stack([torch.randint(1000, 30_000, (count, TOKEN_COUNT)) * masks, masks], 1)


MODELS = {"cnn": create_cnn, "mlp": create_mlp, "resnet": create_resnet, "lora": create_text_classifier}


def create_task(model_name: str, batch_size: int, device: str) -> Task:
    torch.manual_seed(0)
    model, inputs = MODELS[model_name](round(batch_size / SAMPLING_RATE))
    return Task(model.to(device).train(), TensorDataset(inputs, torch.randint(2, (len(inputs),))))


def create_encoding(task: Task, batch_size: int) -> RecordLevel:
    layout = secagg.Layout.of({"update": np.empty(ModelState.from_module(task.model).trainable_count, np.float32)})
    return RecordLevel(layout, 1.0, NOISE_MULTIPLIER, SAMPLING_RATE, STEP_COUNT, 5 * batch_size, "benchmark")


def create_secagg_step(task: Task, batch_size: int, device: str) -> Callable[[], None]:
    encoding = create_encoding(task, batch_size)
    codec = encoding.codec(secagg.plan(5))
    source = UntimedRecords(task, task.train)
    plan_calls(encoding.cost, len(task.train), source.create_records(encoding, None).micro_batch)  # once for a run

    def run_step() -> None:
        lanes = np.zeros(codec.length, f"<u{codec.bits // 8}")
        codec.encode(secagg.Update(source.create_records(encoding, None)), lanes, os.urandom)

    return run_step


def measure_site_round(options: argparse.Namespace) -> float:
    """Return a deployed site's CPU seconds in a whole round on the MLP, from the announcement to its upload."""
    torch.set_num_threads(1)
    task = create_task("mlp", options.batch_size, "cpu")
    identities = [secagg.Identity.generate(f"site-{index}") for index in range(5)]
    roster = secagg.Roster.of(identities)
    policy = SitePolicy(privacy={"unit": "record", "epsilon": 10, "max_records": len(task.train)})
    site = Site(identities[0], roster, secagg.MemoryStore(), task, policy, clock=NonWaitingClock())
    encoding = create_encoding(task, options.batch_size)
    context = Context.create(RoundConfig(round=1, training=LocalTraining()), SharedModel(task.model)).pack()
    peer_policy = secagg.Policy(encodings=(RecordLevel,))
    durations = []
    for number in range(1, 7):
        server = secagg.Server(roster, encoding, number, threat=secagg.ThreatModel(dropouts=0), context=context)
        for peer in identities[1:]:
            client = secagg.Client(peer, roster, secagg.MemoryStore(), peer_policy)
            server.receive(peer.name, client.receive(server.request(peer.name)))
        start_time = time.process_time()  # the server's work from here on is negligible
        client = site.create_client(server.request(site.identity.name))
        server.receive(site.identity.name, client.receive(server.request(site.identity.name)))
        server.advance()
        request = server.request(site.identity.name)
        client.validate_upload(request, context)
        site.compute_update(client, context).run(partial(client.receive, request))
        durations.append(time.process_time() - start_time)
    return min(durations)


def create_opacus_step(mode: str, task: Task, batch_size: int, device: str) -> Callable[[], None]:
    from opacus import PrivacyEngine

    warnings.simplefilter("ignore")
    parameters = list(ModelState.from_module(task.model).trainable.values())
    model, optimizer, *criterion, _ = PrivacyEngine().make_private(
        module=task.model,
        optimizer=torch.optim.SGD(parameters, 0.0),
        data_loader=torch.utils.data.DataLoader(task.train, batch_size),
        criterion=nn.CrossEntropyLoss(),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    compute_loss = criterion[0] if criterion else task.loss
    max_rows = MAX_OPACUS_GRADIENT_VALUES[device] // sum(parameter.numel() for parameter in parameters)

    def run_step() -> None:
        parts = torch.randint(len(task.train), (batch_size,)).split(batch_size if mode == "ghost" else max_rows)
        for part in parts:
            inputs, targets = (tensor.to(device) for tensor in task.train[part])
            optimizer.signal_skip_step(part is not parts[-1])
            compute_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_step


def measure_step(model_name: str, method: str, options: argparse.Namespace) -> tuple[float, float]:
    """Return the seconds of a step and the peak memory in MB: of the process on a CPU, and of the device on a GPU."""
    task = create_task(model_name, options.batch_size, options.device)
    create_step = create_secagg_step if method == "secagg" else partial(create_opacus_step, method)
    run_step = create_step(task, options.batch_size, options.device)
    if options.device == "cuda":
        return measure_min_time(run_step, 10, time.perf_counter), torch.cuda.max_memory_allocated() / 1e6
    torch.set_num_threads(1)
    seconds = measure_min_time(run_step, 1)
    if repeat_count := int(min(10, REPEAT_SECONDS / seconds)):
        seconds = min(seconds, measure_min_time(run_step, repeat_count))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def iterate_rows(options: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for model_name in options.models:
            seconds, megabytes = pool.submit(measure_step, model_name, "secagg", options).result()
            runs = {mode: pool.submit(measure_step, model_name, mode, options) for mode in options.modes}
            results = {mode: run.result() for mode, run in runs.items() if not run.exception()}
            mode = min(results, key=results.__getitem__)
            others = ", ".join(
                f"{name} {results[name][0]:.3g}" if name in results else f"{name} fails" for name in runs
            )
            opacus_seconds, opacus_megabytes = results[mode]
            memory = round(megabytes), round(opacus_megabytes), megabytes / opacus_megabytes
            yield model_name, seconds, others, seconds / opacus_seconds, *memory
            if (model_name, options.device) == ("mlp", "cpu"):
                seconds = pool.submit(measure_site_round, options).result()
                yield "mlp, a site's whole round", seconds, "", seconds / opacus_seconds, "", "", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=OPACUS_MODES, default=OPACUS_MODES)
    parser.add_argument("--batch-size", type=int, default=256, help="the expected size of a site's sample")
    parser.add_argument("--device", choices=MAX_OPACUS_GRADIENT_VALUES, default="cpu")
    header = ["model", "secagg, s", "Opacus, s", "÷ its fastest", "secagg, MB", "that mode, MB", "÷ its memory"]
    print_table(header, iterate_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
