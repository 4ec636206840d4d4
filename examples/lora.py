"""Federates LoRA adapters on DistilBERT. Only the adapters and the head travel.

Needs transformers, peft and datasets, and downloads the model from the Hugging Face hub. The task is to tell
which package of Python's standard library a docstring is from, so there is no data set to fetch.
"""

import ast
import sysconfig
from pathlib import Path

import covey

BASE = "distilbert/distilbert-base-uncased"
PACKAGES = ["asyncio", "email", "logging"]
TOKENS = 24


def make_model(num_classes):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    base = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=num_classes)
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"]))


def docstrings(package):
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    return sorted({ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef)} - {None})


def tokenized():
    from datasets import ClassLabel, Dataset
    from transformers import AutoTokenizer

    rows = [{"text": text, "label": package} for package in PACKAGES for text in docstrings(package)]
    data = Dataset.from_list(rows).cast_column("label", ClassLabel(names=PACKAGES))
    tokenizer, shape = AutoTokenizer.from_pretrained(BASE), {"max_length": TOKENS, "padding": "max_length"}
    encoded = data.map(lambda rows: tokenizer(rows["text"], truncation=True, **shape), batched=True)
    return encoded.select_columns(["input_ids", "attention_mask", "label"]).train_test_split(0.2, seed=0)


def main(**settings):
    defaults = {"clients": 4, "partition": "dirichlet:1", "rounds": 5, "local_steps": 8, "batch_size": 16}
    defaults |= {"optimizer": "adam", "lr": 1e-3}
    # Every client can load the pretrained weights itself, so they need not be sent even once.
    return covey.run(model=make_model, data=tokenized(), send_frozen=False, **defaults | settings)


if __name__ == "__main__":
    result = main()
    result.model.save_pretrained(result.path / "adapter")
    sent = (result.summary["bytes_up"] + result.summary["bytes_down"]) / 1e6
    print(f"Accuracy {result.accuracy:.1%} for {sent:.0f} MB. The adapter is in {result.path / 'adapter'}.")
