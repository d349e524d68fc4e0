"""Routes, and products with the experts that they name, in torch, for several tokens at once."""

import torch
from torch.nn.functional import grouped_mm, linear

from megac.ir.ops import Product, Route


def choose(op: Route, output: torch.Tensor, scores: torch.Tensor, values: torch.Tensor | None = None) -> None:
    order = scores.sort(dim=1, descending=True, stable=True).indices[:, : op.count]
    if values is None:
        values = scores.softmax(1) if op.softmax else scores
    output[:, : op.count], output[:, op.count : 2 * op.count] = values.expand_as(scores).gather(1, order), order


class Chosen:
    """A route's output, [tokens, 2 * count], as pairs of a token and an expert in the order of the experts."""

    def __init__(self, route: torch.Tensor, experts: int) -> None:
        self.count = route.shape[1] // 2
        self.numbers, self.order = route[:, self.count :].flatten().sort(stable=True)
        every = torch.arange(experts, device=route.device)
        self.ends = torch.searchsorted(self.numbers, every, right=True, out_int32=True)

    def dots(
        self,
        op: Product,
        weights: list[torch.Tensor],
        x: torch.Tensor,
        outputs: list[torch.Tensor],
        orders: torch.Tensor | None = None,
    ) -> None:
        """Fill a [tokens, rows] for each of the op's matrices. The weights are converted to the dtype of `x`.

        With `orders`, as a `Coded` has them, the weights' columns are in activation order.
        """
        (rows, columns), firsts = op.expert_shape(), [first for _, first in op.starts()]
        stacked = bool(op.experts and op.experts.axis == "rows")
        inputs = x.reshape(-1, columns).index_select(0, self.order // self.count if stacked else self.order)
        if orders is not None:
            inputs = inputs.gather(1, orders[:, 1].long()[self.numbers.long()])
        if weights[0] is weights[-1] and firsts[-1] == firsts[0] + rows:  # the halves of one matrix take one product
            results = self._multiply(inputs, weights[0], slice(firsts[0], firsts[0] + 2 * rows)).chunk(2, 1)
        else:
            results = tuple(self._multiply(inputs, w, slice(k, k + rows)) for w, k in zip(weights, firsts, strict=True))
        for y, output in zip(results, outputs, strict=True):
            by_token = (output.view(-1, rows) if stacked else torch.empty_like(y)).index_copy_(0, self.order, y)
            if not stacked:
                torch.sum(by_token.view(len(x), self.count, rows), 1, dtype=torch.float32, out=output)

    def _multiply(self, inputs: torch.Tensor, weight: torch.Tensor, rows: slice) -> torch.Tensor:
        takes_shape = len(weight) < 1024 and (rows.stop - rows.start) % 8 == 0
        groups_natively = inputs.is_cuda and torch.cuda.get_device_capability(inputs.device)[0] in (9, 10)
        if groups_natively and inputs.dtype == weight.dtype == torch.bfloat16 and takes_shape:
            return grouped_mm(inputs, weight[:, rows].mT, offs=self.ends)
        groups = enumerate(inputs.tensor_split(self.ends[:-1].tolist()))
        return torch.cat([linear(group, weight[k][rows].to(group.dtype)) for k, group in groups if len(group)])
