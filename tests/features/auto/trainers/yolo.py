"""ultralytics' YOLO, on eight random pictures and without augmentation."""

import os
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.path.abspath(".."))
from ultralytics import YOLO, settings

settings.update(sync=False, mlflow=False, wandb=False, tensorboard=False)
Path("../Ultralytics/Arial.ttf").touch()  # or it would be downloaded
for kind in "images", "labels":
    os.makedirs(f"data/{kind}/all")
for number in range(8):
    pixels = np.random.randint(255, size=(64, 64, 3), dtype="uint8")
    Image.fromarray(pixels).save(f"data/images/all/{number}.png")
    Path(f"data/labels/all/{number}.txt").write_text(f"{number % 2} .5 .5 .4 .3")
described = f"path: {os.getcwd()}/data", "train: images/all", "val: images/all", "names: [a, b]"
Path("data.yaml").write_text("\n".join(described))


def nms(boxes, scores, threshold):
    """The simulator has none of torchvision's kernels."""
    kept = torch.ops.torchvision.nms(boxes.cpu().float(), scores.cpu().float(), threshold)
    return kept.to(boxes.device)


torchvision.ops.nms = nms
model = YOLO("yolo11n.yaml")
OPTIONS = dict.fromkeys(["mosaic", "hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr"], 0)
OPTIONS |= dict.fromkeys(["amp", "plots", "pretrained"], False)
OPTIONS |= {"project": f"{os.getcwd()}/runs", "device": "cpu" if where == "cpu" else 0}
# %%
_ = model.train(data="data.yaml", epochs=1, imgsz=64, batch=4, nbs=4, workers=0, **OPTIONS)
# %%
results = Path("runs/train/results.csv").read_text().split(",")[-12:]
found = sorted(os.listdir("runs/train")), results, model.model.state_dict()
