"""Train five sites in NVFlare's simulator, with secure aggregation. Run it from this directory."""

import argparse

from model import Network
from nvflare.app_opt.pt.recipes import FedAvgRecipe

from secagg.dp import noise_for
from secagg.fl.adapters.nvflare import SecureSimEnv, add_secure_aggregation

SITE_COUNT = 5
ROUND_COUNT = 3


def create_recipe() -> FedAvgRecipe:
    return FedAvgRecipe(model=Network(), train_script="client.py", min_clients=SITE_COUNT, num_rounds=ROUND_COUNT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, help="each site's client-level budget; by default, no DP")
    parser.add_argument("--workspace", default="workspace", help="the directory for the models and the logs")
    arguments = parser.parse_args()
    recipe = create_recipe()
    if arguments.epsilon:
        noise_multiplier = noise_for(epsilon=arguments.epsilon, delta=1e-5, steps=ROUND_COUNT)
        add_secure_aggregation(recipe, constants=Network(), clip=1.0, noise_multiplier=noise_multiplier)
    else:
        add_secure_aggregation(recipe, constants=Network(), metrics={"accuracy": 1})
    recipe.execute(SecureSimEnv(num_clients=SITE_COUNT, workspace_root=arguments.workspace, epsilon=arguments.epsilon))


if __name__ == "__main__":
    main()
