"""Fine-tune the pretrained all-MiniLM-L6-v2 to tell questions from requests, on the best device here.

pip install ".[examples]"
python examples/finetune.py [--device DEVICE] [--steps 12]

Only the line that chooses the device knows of devfw.
"""

import argparse
import random

import torch
import transformers

import devfw

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FORMS = {
    "question": ["Where is the {}?", "Who took the {} from the hall?", "Is that your {}?", "How old is this {}?"],
    "request": ["Bring me the {}.", "Please put the {} on the shelf.", "Leave that {} alone.", "Clean your {} now."],
}
THINGS = ["lamp", "bicycle", "kettle", "map", "violin", "ladder", "coat", "clock", "basket", "camera"]


def sentences(things: list[str]) -> list[tuple[str, int]]:
    return [(form.format(x), label) for label, forms in enumerate(FORMS.values()) for form in forms for x in things]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=12)
    given = parser.parse_args()
    device = devfw.torch_device(given.device)

    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(FORMS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def batch(examples: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = zip(*examples, strict=True)
        tokens = tokenizer(list(texts), padding="max_length", max_length=12, return_tensors="pt")
        return {**tokens.to(device), "labels": torch.tensor(labels, device=device)}

    model.train()
    for step in range(1, given.steps + 1):
        loss = model(**batch(random.sample(sentences(THINGS[2:]), 8))).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    unseen = batch(sentences(THINGS[:2]))
    with torch.no_grad():
        right = model.eval()(**unseen).logits.argmax(-1) == unseen["labels"]
    print(f"{right.sum()} of {len(right)} unseen sentences are right, on {device}")


if __name__ == "__main__":
    main()
