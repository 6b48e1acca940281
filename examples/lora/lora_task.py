"""LoRA fine-tuning of DistilBERT to classify sentences, in batches padded to their longest sentence."""

import csv
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from secagg.fl import Task
from secagg.fl.metrics import AUROC

MODEL_NAME = "distilbert/distilbert-base-uncased"
SIMULATED_SITE_COUNT = 3
BATCH_SIZE = 16
MAX_TOKEN_COUNT = 128

SUBJECTS = ["the visit", "the care on the ward", "my treatment", "the food", "the advice that I got at the front desk"]
ENDINGS = ["", " overall", " from start to finish", " on both of the days that I spent there in March"]
# By class. The test sentences use other adjectives, which only a pretrained model can classify.
TRAIN_ADJECTIVES = [["bad", "awful", "poor", "careless", "useless"], ["good", "great", "kind", "excellent", "helpful"]]
TEST_ADJECTIVES = [["terrible", "dreadful", "rude", "sloppy"], ["wonderful", "superb", "pleasant", "friendly"]]


def create_task(site=None, directory=None, example_count="128", token_count=None):
    """Return one site's task or, without `site` and `directory`, a task with data for each simulated site.

    Args:
        site: The seed of this site's generated sentences.
        directory: Holds train.csv and test.csv, with the columns `text` and `label` (0 or 1), to use instead.
        example_count: The number of generated sentences in each data set.
        token_count: A fixed length for every row, which record-level DP needs to derive its reply time.
    """
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    lengths = {"max_length": int(token_count or MAX_TOKEN_COUNT), "padding": "max_length" if token_count else False}

    def create_loader(sentences):
        rows = [{**tokenizer(text, truncation=True, **lengths), "label": label} for text, label in sentences]
        return DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer))

    def load_data(file_name, adjectives):
        if directory:
            return create_loader(read_sentences(Path(directory) / file_name))
        seeds = range(SIMULATED_SITE_COUNT) if site is None else [int(site)]
        loaders = [create_loader(generate_sentences(adjectives, int(example_count), seed)) for seed in seeds]
        return loaders if site is None else loaders[0]

    train = load_data("train.csv", TRAIN_ADJECTIVES)
    return Task(create_model(), train, load_data("test.csv", TEST_ADJECTIVES), metrics={"auroc": AUROC()})


def create_model():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # peft keeps a frozen copy of the new head, which must be equal at every party
        model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=2)
        return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"]))


def read_sentences(path):
    with path.open(newline="", encoding="utf-8-sig") as file:  # a spreadsheet may write a byte order mark
        return [(row["text"], int(row["label"])) for row in csv.DictReader(file)]


def generate_sentences(adjectives, count, seed):
    rng = random.Random(seed)
    labels = [index % 2 for index in range(count)]
    return [
        (f"{rng.choice(SUBJECTS)} was {rng.choice(adjectives[label])}{rng.choice(ENDINGS)}.", label) for label in labels
    ]
