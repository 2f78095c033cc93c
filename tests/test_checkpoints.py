"""Checkpoints as training scripts save them. Each must give the trained model's own logits."""

import argparse
import collections
import pathlib
import zipfile

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.utils import prune

from saliency_cli import Settings
from saliency_cli.errors import SaliencyError, UsageError
from saliency_cli.models.load import load_model

SMALL = "shufflenet_v2_x0_5"


class AttributeDict(dict):
    """As Lightning keeps hyperparameters."""


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(1)
    model = torchvision.models.get_model(SMALL, num_classes=3)
    for _ in range(3):
        model(torch.randn(4, 3, 32, 32))
    return model.eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.pt"


def load(path, model=SMALL, **settings):
    return load_model(Settings(model=model, weights=path, **{"input_size": 32, **settings}))


def assert_same(loaded, model):
    x = torch.randn(2, *loaded.preprocessing.shape)
    assert torch.equal(loaded.module(x), model.eval()(x))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def zeroed(state):
    return {key: torch.zeros_like(value) for key, value in state.items()}


def lightning(state):
    options = argparse.Namespace(lr=np.float64(0.1), data=pathlib.Path("data"), weights=np.ones(3))
    return {
        "state_dict": {
            **prefixed(state, "model."),
            "criterion.weight": torch.ones(3),
            "val_acc.tp": torch.ones(1),
        },
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}}],
        "hyper_parameters": AttributeDict(options=options, seen=collections.defaultdict(list, a=[1])),
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "loss": torch.tensor(0.1), "model_state_dict": state},
        lambda state: {"ema": zeroed(state), "model": prefixed(state, "module.")},
        lambda state: {"run": {"my_net": prefixed(state, "_orig_mod.module.")}},
        lambda state: (state, 12),
        lambda state: {**prefixed(zeroed(state), "ema_model."), **prefixed(state, "net.backbone.")},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
        lightning,
    ],
)
def test_wrappings(trained, path, wrap):
    torch.save(wrap(trained.state_dict()), path)
    loaded = load(path, classes="a,b,c")
    assert_same(loaded, trained)
    assert loaded.class_names == ["a", "b", "c"]
    assert "The checkpoint's head (fc) has 3 outputs." in loaded.notes


def test_formats_have_one_digest(trained, tmp_path):
    state = trained.state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    safetensors.torch.save_file(state, tmp_path / "b.bin")
    torch.save(state, tmp_path / "c.pth", _use_new_zipfile_serialization=False)
    torch.save(state, tmp_path / "d.safetensors")
    models = [load(path) for path in tmp_path.iterdir()]
    assert len({model.weights.digest for model in models}) == 1
    assert_same(models[0], trained)
    assert models[0].class_names == []


def test_half_precision_saved_on_a_gpu(trained, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save({key: value.half() for key, value in trained.state_dict().items()}, path)
    assert b"cuda:3" in path.read_bytes()
    weight = load(path).module.fc.weight
    assert weight.dtype == torch.float32
    assert torch.equal(weight, trained.fc.weight.half().float())


def test_saved_while_pruned(path):
    model = torchvision.models.get_model(SMALL)
    prune.l1_unstructured(model.fc, "weight", 0.5)
    torch.save(model.state_dict(), path)
    assert_same(load(path), model)


def test_class_names(trained, path):
    torch.save({"model": trained.state_dict(), "class_to_idx": {"b": 1, "c": 2, "a": 0}}, path)
    assert load(path).class_names == ["a", "b", "c"]
    with pytest.raises(UsageError, match="2 names, but the model has 3 outputs"):
        load(path, classes="ants,bees")


def test_one_logit_takes_one_name_or_two(path):
    torch.save(torchvision.models.get_model(SMALL, num_classes=1).state_dict(), path)
    assert load(path, classes="ants,bees").class_names == ["ants", "bees"]
    assert load(path, classes="bee").class_names == ["not bee", "bee"]


def test_one_input_channel(path):
    model = torchvision.models.get_model(SMALL)
    model.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    torch.save(model.state_dict(), path)
    loaded = load(path)
    assert (loaded.preprocessing.mean, loaded.preprocessing.std) == ((0.449,), (0.226,))
    assert_same(loaded, model)


@pytest.mark.parametrize("names", [{}, {"downsample": "shortcut", "fc": "linear"}])
def test_cifar_resnet(path, names):
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    state = model.state_dict()
    torch.save(
        {".".join(names.get(part, part) for part in key.split(".")): state[key] for key in state}, path
    )
    loaded = load(path, "resnet18", input_size=None)
    assert (loaded.preprocessing.shape, loaded.preprocessing.resize) == ((3, 32, 32), (32,))
    assert_same(loaded, model)


def test_googlenet_with_auxiliary_heads(path):
    model = torchvision.models.googlenet(num_classes=2, transform_input=True, init_weights=False)
    torch.save(model.state_dict(), path)
    assert_same(load(path, "googlenet"), model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda state: {k.replace("fc.", "fc.1."): v for k, v in state.items()},
            "missing: fc.weight.*\n.*fc.1.weight",
        ),
        (
            lambda state: {**state, "fc.weight": torch.ones(3, 7)},
            r"fc.weight is \(3, 7\) in the file and \(1000, 1024\)",
        ),
        (
            lambda state: {**prefixed(state, "net."), "head.weight": torch.ones(2, 3)},
            "unexpected: head.weight",
        ),
    ],
)
def test_a_mismatch_is_named(trained, path, change, words):
    torch.save(change(trained.state_dict()), path)
    with pytest.raises(SaliencyError, match=words) as raised:
        load(path)
    assert "py:" in str(raised.value)


@pytest.mark.parametrize("nested", [False, True])
def test_a_whole_model_is_refused_with_lines_that_convert_it(trained, path, nested, monkeypatch):
    torch.save({"model": trained} if nested else trained, path)
    with pytest.raises(SaliencyError, match="whole pickled model") as raised:
        load(path)
    monkeypatch.chdir(path.parent)
    exec("\n".join(line.strip() for line in str(raised.value).splitlines()[1:]), {"torch": torch})
    assert_same(load("weights.pt"), trained)


def test_nothing_in_a_checkpoint_is_run(trained, path):
    marker = path.with_name("marker")
    torch.save({"model": trained.state_dict(), "extra": Touches(marker)}, path)
    assert_same(load(path), trained)
    assert not marker.exists()


def torchscript(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/constants.pkl", "")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "Cannot read"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "damaged"),
        (lambda path: path.write_text("<html>Sign in</html>"), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({"epoch": 1}, path), "no state dict"),
        (lambda path: torch.save(nn.Linear(1, 1), path, _use_new_zipfile_serialization=False), "convert it"),
        (torchscript, "TorchScript"),
    ],
)
def test_files_that_are_no_checkpoint(path, spoil, words):
    torch.save(nn.Linear(20, 20).state_dict(), path)
    spoil(path)
    with pytest.raises(SaliencyError, match=words):
        load(path)


def test_a_timm_model_fine_tuned_at_another_size(path):
    model = timm.create_model("test_vit", num_classes=2, in_chans=1, img_size=32)
    torch.save({"state_dict": model.state_dict()}, path)
    loaded = load(path, "timm:test_vit")
    assert (loaded.preprocessing.shape, loaded.class_names) == ((1, 32, 32), [])
    assert_same(loaded, model)


def test_a_fine_tuned_transformers_model(path):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    transformers.ResNetConfig(**sizes, num_labels=5).save_pretrained(path.parent)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, num_labels=3)).eval()
    torch.save(model.state_dict(), path)
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(load(path, f"hf:{path.parent}").module(x).logits, model(x).logits)


def test_a_vits_input_size_comes_from_its_checkpoint(path, monkeypatch):
    def tiny(name, image_size):
        return torchvision.models.VisionTransformer(image_size, 16, 1, 2, 8, 8)

    monkeypatch.setattr(torchvision.models, "get_model", tiny)
    torch.save(tiny("", 384).state_dict(), path)
    assert load(path, "vit_b_16", input_size=None).preprocessing.input_size == (384, 384)
