"""The other tools doing our job: a full-size PNG overlay for each photo in a folder, in batches.

Each is written as its documentation has it, and imports only what it needs. run.py starts this script.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH = 64 if DEVICE == "cuda" else 8  # on a CPU, larger batches are slower
PREPROCESS = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class Photos:
    def __init__(self, folder):
        self.files = sorted(folder.iterdir())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        photo = Image.open(self.files[index]).convert("RGB")
        return self.files[index].name, photo, PREPROCESS(photo)


def collate(rows):
    names, photos, inputs = zip(*rows, strict=True)
    return names, photos, torch.stack(inputs)


def unit(values):
    return (values - values.min()) / (np.ptp(values) + 1e-12)


def plain_inference(model, method):
    @torch.inference_mode()
    def classify(batch):
        return model(batch).argmax(1).cpu().numpy()

    return classify, None


def pytorch_grad_cam(model, method):
    import cv2
    from pytorch_grad_cam import AblationCAM, GradCAM, ScoreCAM
    from pytorch_grad_cam.utils.image import show_cam_on_image

    kind = {"gradcam": GradCAM, "ablationcam": AblationCAM, "scorecam": ScoreCAM}[method]
    cam = kind(model=model, target_layers=[model.layer4[-1]])

    def draw(photo, values, path):
        overlay = show_cam_on_image(np.float32(photo) / 255, cv2.resize(values, photo.size), use_rgb=True)
        cv2.imwrite(str(path), cv2.cvtColor(overlay, cv2.COLOR_RGB2BGR))

    return lambda batch: cam(input_tensor=batch, targets=None), draw


def torchcam(model, method):
    from torchcam.methods import GradCAM
    from torchcam.utils import overlay_mask

    extractor = GradCAM(model, "layer4")

    def explain(batch):
        logits = model(batch)
        return extractor(logits.argmax(1).tolist(), logits)[0].cpu().numpy()

    def draw(photo, values, path):
        overlay_mask(photo, Image.fromarray(values), alpha=0.5).save(path)

    return explain, draw


def captum_maps(forward, layer, method, batch, target):
    from captum import attr

    if method == "gradcam":
        maps = attr.LayerGradCam(forward, layer).attribute(batch, target, relu_attributions=True)[:, 0]
    elif method == "saliency":
        maps = attr.Saliency(forward).attribute(batch.requires_grad_(), target).amax(1)
    elif method == "integratedgradients":
        steps = attr.IntegratedGradients(forward)
        maps = steps.attribute(batch, target=target, n_steps=50, internal_batch_size=BATCH).sum(1)
    else:
        maps = attr.Occlusion(forward).attribute(
            batch, (3, 32, 32), (3, 16, 16), target=target, perturbations_per_eval=BATCH // len(batch)
        )[:, 0]
    return maps.detach().float().cpu().numpy()


def captum(model, method):
    from matplotlib import colormaps

    def explain(batch):
        with torch.no_grad():
            target = model(batch).argmax(1)
        return captum_maps(model, model.layer4, method, batch, target)

    def draw(photo, values, path):
        # Captum's own visualiser draws a matplotlib figure, which is far slower and not full size.
        large = Image.fromarray(unit(values)).resize(photo.size, Image.Resampling.BILINEAR)
        colours = colormaps["turbo"](np.asarray(large), bytes=True)[..., :3]
        Image.blend(photo, Image.fromarray(colours), 0.5).save(path)

    return explain, draw


def tuned_captum(model, method):
    """Loader workers, channels-last, frozen weights, no pass to find the class, a palette, quick PNGs."""
    from matplotlib import colormaps

    model.requires_grad_(False).to(memory_format=torch.channels_last)
    palette = colormaps["turbo"](np.arange(256), bytes=True)[:, :3].tobytes()

    def explain(batch):
        batch = batch.contiguous(memory_format=torch.channels_last)
        return captum_maps(lambda inputs: model(inputs).amax(1), model.layer4, method, batch, None)

    def draw(photo, values, path):
        levels = Image.fromarray(np.uint8(255 * unit(values))).resize(photo.size, Image.Resampling.BILINEAR)
        levels.putpalette(palette)
        Image.blend(photo, levels.convert("RGB"), 0.5).save(path, compress_level=1)

    return explain, draw


TOOLS = {
    "plain inference": plain_inference,
    "pytorch-grad-cam": pytorch_grad_cam,
    "torchcam": torchcam,
    "Captum": captum,
    "tuned Captum": tuned_captum,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("method")
    parser.add_argument("model")
    for name in ("weights", "photos", "output"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    model = torchvision.models.get_model(args.model)
    model.load_state_dict(torch.load(args.weights))
    explain, draw = TOOLS[args.tool](model.eval().to(DEVICE), args.method)
    raw = args.output / args.method / "raw"
    raw.mkdir(parents=True)
    workers = len(os.sched_getaffinity(0)) if args.tool == "tuned Captum" else 0
    loader = DataLoader(
        Photos(args.photos), BATCH, num_workers=workers, collate_fn=collate, pin_memory=DEVICE == "cuda"
    )
    for number, (names, photos, batch) in enumerate(loader):
        maps = explain(batch.to(DEVICE))
        for name, photo, values in zip(names, photos, maps, strict=True) if draw else ():
            draw(photo, values, args.output / f"{name}.png")
            if number == 0:  # enough to check that the tools agree
                np.save(raw / f"{name}.npy", values)


if __name__ == "__main__":
    main()
