"""RMSNorm."""

import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    """Normalises in the type of its weight, so that half-precision inputs are squared in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.type_as(self.weight), self.normalized_shape, self.weight, self.eps).type_as(x)
