"""Train a concept model with Lightning, and explain a file from the checkpoint.

The data set and the transforms are those of own_loop.py. It needs: pip install lightning
"""

from pathlib import Path

import lightning
import timm
import torch
from own_loop import AUGMENTED, CLASSES, CONCEPTS, EPOCHS, TRANSFORM, Shapes, draw_images
from torch.utils.data import DataLoader

import xbottleneck as xb


class ConceptClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        net = timm.create_model("test_resnet")  # or "resnet18", with pretrained=True
        self.model = xb.wrap_with_cem(
            net, CONCEPTS, classes=CLASSES, preprocessing=TRANSFORM, finetune=True
        )
        self.criterion = xb.ConceptLoss(self.model)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        loss = self.criterion(*batch)
        self.log_dict(self.criterion.terms)
        return loss

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("val_loss", self.criterion(*batch))

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    lightning.seed_everything(0)
    table = draw_images(Path("shapes"))
    train, val, test = table[:450], table[450:500], table[500:]
    trainer = lightning.Trainer(max_epochs=EPOCHS, enable_progress_bar=False)
    trainer.fit(
        ConceptClassifier(),
        DataLoader(Shapes(train, AUGMENTED), batch_size=32, shuffle=True),
        DataLoader(Shapes(val, TRANSFORM), batch_size=32),
    )
    trainer.save_checkpoint("shapes.ckpt")

    model = ConceptClassifier.load_from_checkpoint("shapes.ckpt").model
    print(xb.evaluate(model, Shapes(test, TRANSFORM)), end="\n\n")
    print(model.explain(test.file.iloc[0], intervene={"colour": "blue"}))


if __name__ == "__main__":
    main()
