"""Train small heads on a frozen ResNet-18, since no trained model of these tasks could be downloaded.

    python benchmarks/task_heads.py ANTS_BEES COCO OUTPUT

ANTS_BEES has train/ and val/, each with ants/ and bees/. COCO has images/, and masks/ of category ids.
OUTPUT gets insects.pt, count.pt and people.pt, held-out images with their truth, and a run of each head.
"""

import csv
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import normalize, to_tensor

from saliency_cli import Settings, run

SIDE, PERSON, TRAINING_PHOTOS = 320, 1, 35


def backbone():
    net = torchvision.models.resnet18().eval().requires_grad_(False)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net


def as_input(picture):
    return normalize(to_tensor(picture), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


class People(nn.Module):
    """One channel: is this pixel a person's?"""

    def __init__(self):
        super().__init__()
        stages = list(backbone().children())
        self.early, self.late = nn.Sequential(*stages[:6]), nn.Sequential(*stages[6:8])
        self.reduce = nn.Conv2d(512, 16, 1)
        self.head = nn.Sequential(nn.Conv2d(128 + 16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 1))

    def decode(self, fine, coarse):
        coarse = functional.interpolate(self.reduce(coarse), fine.shape[2:], mode="bilinear")
        return functional.interpolate(
            self.head(torch.cat([fine, coarse], 1)), scale_factor=8.0, mode="bilinear"
        )

    def forward(self, x):
        return self.decode(fine := self.early(x), self.late(fine))


def fit(parameters, loss, steps):
    optimiser = torch.optim.AdamW(parameters, 3e-3, weight_decay=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def pairs(folder, count, rng):
    """Two photos side by side, each of ants, of bees or plain grey."""
    files = {name: sorted((folder / name).iterdir()) for name in ("ants", "bees")}
    for _ in range(count):
        picture, halves = Image.new("RGB", (320, 160), "grey"), rng.choices([*files, ""], (2, 2, 1), k=2)
        for place, name in enumerate(halves):
            if name:
                picture.paste(ImageOps.fit(Image.open(rng.choice(files[name])), (160, 160)), (160 * place, 0))
        yield picture, halves


def train_insects(folder, output):
    net, rng = backbone(), random.Random(0)
    net.fc = nn.Identity()
    pictures, halves = zip(*pairs(folder / "train", 300, rng), strict=True)
    features = torch.cat([net(as_input(picture)) for picture in pictures])
    counts = torch.tensor([[each.count("ants"), each.count("bees")] for each in halves]).float()
    for name, truth, measure in (
        ("insects", counts.clamp(max=1), functional.binary_cross_entropy_with_logits),
        ("count", counts[:, 1:] - counts[:, :1], functional.mse_loss),
    ):
        head = net.fc = nn.Linear(512, truth.shape[1])

        def loss(head=head, truth=truth, measure=measure):
            return measure(head(features), truth) + 0.01 * head.weight.square().sum()

        fit(head.parameters(), loss, 1500)
        torch.save(net.state_dict(), output / f"{name}.pt")
    (output / "pairs").mkdir(exist_ok=True)
    with (output / "pairs.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "left_half", "right_half", "ants", "bees", "bees_less_ants"])
        for number, (picture, (left, right)) in enumerate(pairs(folder / "val", 60, rng)):
            picture.save(output / f"pairs/{number:02}.png")
            ants, bees = ((left, right).count(name) for name in ("ants", "bees"))
            table.writerow([f"{number:02}.png", left, right, min(ants, 1), min(bees, 1), bees - ants])


def train_people(folder, output):
    model, examples = People().eval(), []
    for name in ("people", "people_masks"):
        (output / name).mkdir(exist_ok=True)
    for number, path in enumerate(sorted((folder / "images").iterdir())):
        photo = Image.open(path).convert("RGB")
        mask = Image.fromarray(np.asarray(Image.open(folder / "masks" / f"{path.stem}.png")) == PERSON)
        if number >= TRAINING_PHOTOS:
            photo.save(output / "people" / path.name, quality=95)
            mask.save(output / "people_masks" / f"{path.stem}.png")
            continue
        for turn in (lambda picture: picture, ImageOps.mirror):
            fine = model.early(as_input(turn(photo).resize((SIDE, SIDE))))
            examples.append((fine, model.late(fine), to_tensor(turn(mask).resize((SIDE, SIDE)))[None]))

    def loss():
        fine, coarse, masks = map(torch.cat, zip(*random.sample(examples, 6), strict=True))
        return functional.binary_cross_entropy_with_logits(model.decode(fine, coarse), masks)

    fit([*model.reduce.parameters(), *model.head.parameters()], loss, 300)
    torch.save(model.state_dict(), output / "people.pt")


def explained(output, name, **settings):
    """Prints the scorecard, and gives each record with its raw map."""
    summary = run(
        Settings(weights=output / f"{name}.pt", output=output / f"{name}_run", save="overlay,raw", **settings)
    )
    print(name, summary.scorecard.headline)
    records = map(json.loads, (output / f"{name}_run/manifest.jsonl").read_text().splitlines())
    return [(it, np.load(output / f"{name}_run" / it["files"]["raw"])) for it in records if it["files"]]


def measure(output):
    with (output / "pairs.csv").open() as file:
        halves = {row["file"]: (row["left_half"], row["right_half"]) for row in csv.DictReader(file)}
    mixed = {name: pair for name, pair in halves.items() if set(pair) == {"ants", "bees"}}
    pairs = {
        "inputs": output / "pairs",
        "truth": output / "pairs.csv",
        "input_size": "160x320",
        "fit": "stretch",
    }

    def on(raw, image, insect):
        return np.hsplit(raw, 2)[mixed[image].index(insect)].sum()

    maps = explained(output, "insects", task="multilabel", classes="ants,bees", target="all,missed", **pairs)
    shares = [on(raw, it["image"], it["label"]) / raw.sum() for it, raw in maps if it["image"] in mixed]
    print(f"  {np.mean(shares):.0%} of the mass on the label's own half, over {len(shares)} maps")
    maps = explained(output, "count", task="regress", classes="bees_less_ants", **pairs)
    signs = [
        on(raw, it["image"], "bees") > 0 > on(raw, it["image"], "ants")
        for it, raw in maps
        if it["image"] in mixed
    ]
    print(f"  the bees' half sums above zero and the ants' below in {sum(signs)} of {len(signs)}")
    people = {"inputs": output / "people", "truth": output / "people_masks", "input_size": SIDE}
    explained(
        output, "people", model=f"py:{__file__}:People", classes="person", target="all,false,missed", **people
    )


if __name__ == "__main__":
    insects, coco, output = map(Path, sys.argv[1:])
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    random.seed(0)
    train_insects(insects, output)
    train_people(coco, output)
    measure(output)
