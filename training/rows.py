"""Training a large table of which a step moves only the rows that it looks up, as in modded-nanogpt's record 92."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch

BETA, EPSILON = 0.95, 1e-10


class RowAdam(torch.optim.Optimizer):
    """Adam without momentum, and with one second moment for each row. The table's gradient is a sparse tensor."""

    _step_supports_amp_scaling = True  # as in `MuonAdamW`
    found_inf: Tensor | None = None

    def __init__(self, table: Any, lr: float, weight_decay: float) -> None:
        peaks = {"initial_lr": lr, "initial_weight_decay": weight_decay}
        super().__init__([table.weight], {"lr": lr, "weight_decay": weight_decay, **peaks})
        self.table = table
        self.moments = table.weight.new_zeros(len(table.weight), 2)  # of the squared gradient, and of 1 for its bias
        self.row_count = 0  # of this step's gradient, without its padding

    def select_rows(self, batch: Batch) -> None:
        """Give the table a zero gradient for the rows that the batch of all ranks looks up.

        The host finds them, so it need not wait for the device. The last row is repeated, so that the shape is fixed.
        """
        weight = self.table.weight
        rows = self.table.rows_of(batch.tokens, batch.positions).unique()
        self.row_count = len(rows)
        rows = F.pad(rows, (0, min(batch.tokens.numel(), len(weight)) - len(rows)), value=int(rows[-1]))
        rows = (rows.pin_memory() if weight.is_cuda else rows).to(weight.device, non_blocking=weight.is_cuda)
        zeros = weight.new_zeros(len(rows), weight.size(1))
        weight.grad = torch.sparse_coo_tensor(rows[None], zeros, weight.shape, check_invariants=False)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the rows whose gradient is not 0, unless `found_inf` cancels the step."""
        (group,) = self.param_groups
        weight = self.table.weight
        rows = weight.grad._indices()[0]
        gradient = weight.grad._values()  # (rows, width)
        applies = weight.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        square = gradient.norm(dim=1, keepdim=True).square() / gradient.size(1)
        moves = square * applies > 0

        moments = self.moments[rows]
        change = torch.where(moves, (1 - BETA) * (F.pad(square, (0, 1), value=1.0) - moments), 0.0)
        self.moments.index_add_(0, rows, change)
        mean_square, bias = (moments + change).split(1, dim=1)
        update = torch.where(moves, gradient, 0.0).div_((mean_square / bias.clamp(min=EPSILON)).sqrt() + EPSILON)
        if group["weight_decay"]:  # for repeated data, where it is the rarely seen rows that must fade
            weight.mul_(1 - applies * group["lr"] * group["weight_decay"])
        weight.index_add_(0, rows, update, alpha=-group["lr"])
