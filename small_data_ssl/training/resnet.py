"""torchvision's ResNet-50, with the methods that the run and the evaluators call on a ViT."""

from collections.abc import Iterator

from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from small_data_ssl.training import parallel


class ResNet50(ResNet):
    """Normalised images (B, 3, S, S) -> features (B, 2048): the last stage's mean over places."""

    arch, width, depth, pool, cls_token = "resnet50", 2048, 4, "mean", None

    def __init__(self, image_size: int) -> None:
        # As in SimCLR's and VICReg's own code, each block's branch starts at 0.
        norm = parallel.SharedBatchNorm
        super().__init__(Bottleneck, [3, 4, 6, 3], zero_init_residual=True, norm_layer=norm)
        self.image_size = image_size
        self.fc, self.norm = nn.Identity(), nn.Identity()  # no classifier, and no final norm

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(parallel.shared_out(super().forward, images))

    def layers(self, images: Tensor) -> Iterator[Tensor]:
        """The output of each of the four stages in turn."""
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            yield (x := stage(x))

    def pooled(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=(2, 3))
