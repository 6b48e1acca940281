"""An ordinary NVFlare training script. It does not import secagg."""

import nvflare.client as flare
import torch
from model import Network
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

flare.init()
site_index = int(flare.get_site_name().removeprefix("site-")) - 1
images, labels = load_digits(return_X_y=True)
rows = slice(300 * site_index, 300 * site_index + 150 + 30 * site_index)
images, labels = torch.tensor(images[rows] / 16, dtype=torch.float32), torch.tensor(labels[rows])
network = Network()

while flare.is_running():
    network.load_state_dict(flare.receive().params)
    accuracy = (network.eval()(images).argmax(1) == labels).float().mean().item()
    optimizer = torch.optim.SGD(network.train().parameters(), lr=0.1)
    batches = list(zip(images.split(30), labels.split(30), strict=True)) * 3
    for batch_images, batch_labels in batches:
        optimizer.zero_grad()
        cross_entropy(network(batch_images), batch_labels).backward()
        optimizer.step()
    meta = {"NUM_STEPS_CURRENT_ROUND": len(batches)}
    flare.send(flare.FLModel(params=network.state_dict(), metrics={"accuracy": accuracy}, meta=meta))
