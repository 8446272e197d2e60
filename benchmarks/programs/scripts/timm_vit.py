"""Fine-tuning a pretrained ViT-B/16 with timm's mixup, optimizer, loss scaler and moving average."""

import timm
import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch

model = timm.create_model("vit_base_patch16_224", pretrained=True, num_classes=100, drop_path_rate=0.1).cuda()
optimizer, scaler = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-4), timm.utils.NativeScaler()
average, mixup = timm.utils.ModelEmaV3(model), timm.data.Mixup(num_classes=100)
for step in range(5):
    images, labels = mixup(
        torch.randn(32, 3, 224, 224, device="cuda"), torch.randint(0, 100, (32,), device="cuda")
    )
    with torch.autocast("cuda"):
        loss = timm.loss.SoftTargetCrossEntropy()(model(images), labels)
    scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
    optimizer.zero_grad()
    average.update(model, step=step)
