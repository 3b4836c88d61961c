"""A vision learner on JPEG files. Its argument names a fault, and `# blame: FAULT` marks the line."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from fastai.vision.all import *
from PIL import Image

fault = sys.argv[1]
torch.set_num_threads(1)
Path("images").mkdir(exist_ok=True)
for number in range(80):
    pixels = np.random.default_rng(number).integers(0, 255, (40, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(f"images/{'cat' if number % 2 else 'dog'}_{number}.jpg")
training = False


def label(path):
    if fault == "slow-items" and training:
        time.sleep(0.06)  # blame: slow-items
    return path.name[:3]


class Sharpen(Transform):
    def encodes(self, images: TensorImage):
        if fault == "slow-batches" and training:
            time.sleep(0.5)  # blame: slow-batches
        return images


class Hungry(Callback):
    def after_pred(self):
        if fault == "memory" and self.iter == 2:
            torch.empty(1 << 46)


block = DataBlock(
    (ImageBlock, CategoryBlock),
    get_items=get_image_files,
    get_y=label,
    splitter=RandomSplitter(seed=0),
    item_tfms=Resize(32),
    batch_tfms=[Sharpen(), Flip()],
)
dls = block.dataloaders("images", bs=8, num_workers=0 if fault == "slow-items" else 1)  # blame: memory
learn = vision_learner(dls, resnet18, pretrained=False, metrics=accuracy, cbs=Hungry())
training = True
learn.fit_one_cycle(3)
