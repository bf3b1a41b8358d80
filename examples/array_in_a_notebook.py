"""Training on an array. Each `# %%` begins a cell of a notebook."""

# %%
import numpy as np

import trainer

# %% 2,000 grey images of a ring or a disc, as (N, H, W) in [0, 1].
random = np.random.default_rng(0)
y, x = np.mgrid[:16, :16]
centres, radii = random.uniform(5, 11, (2, 2000, 1, 1)), random.uniform(3, 5, (2000, 1, 1))
distances = np.hypot(y - centres[0], x - centres[1]) - radii
labels = random.choice(["ring", "disc"], 2000)
images = np.clip(1 - np.where(labels[:, None, None] == "ring", np.abs(distances), distances), 0, 1)

# %% Interrupt the kernel to save and stop. Run the cell again to go on.
model = trainer.fit(images, size=16, steps=400, dataset={"channels": 1}, out="runs/shapes")
model.sample(16)

# %% With (image, label) pairs, the model learns the classes too.
pairs = list(zip(images, labels, strict=True))
model = trainer.fit(pairs, size=16, steps=400, dataset={"channels": 1}, out="runs/named-shapes")
model.sample(label=8 * ["ring"] + 8 * ["disc"])
