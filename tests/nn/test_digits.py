"""A convolutional network of our layers learns scikit-learn's digits with LARS."""

import torch
from sklearn.datasets import load_digits

import stepfuse as sf
from stepfuse.nn.layers import elementwise, pairwise


def test_lars_trains_a_network_to_over_95_percent(monkeypatch):
    # These batches are so small that torch's kernels would otherwise do all the work.
    for route in (elementwise._MISH, elementwise._SELU, pairwise._BCE):
        monkeypatch.setattr(route, "forced", True)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels)).tensor_split([400])
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 12, 3, padding=1),
        sf.nn.BatchNorm2d(12),
        sf.nn.Mish(inplace=True),
        sf.nn.MaxPool2d(2),
        torch.nn.Conv2d(12, 24, 3, padding=1),
        sf.nn.GroupNorm(4, 24),
        sf.nn.SELU(),
        torch.nn.Flatten(),
        sf.nn.Dropout(0.1),
        sf.nn.Linear(24 * 4 * 4, 10),
    )
    criterion = sf.nn.BCEWithLogitsLoss(pos_weight=torch.full((10,), 3.0))
    epochs, batches = 8, 20
    optimizer = sf.optim.LARS(model.parameters(), lr=2.0, lars_coeff=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for batch in training[torch.randperm(len(training))].tensor_split(batches):
            optimizer.zero_grad()
            criterion(model(images[batch]), torch.eye(10)[labels[batch]]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        accuracy = (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean()
    assert accuracy > 0.95
