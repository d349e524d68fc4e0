"""Cut a rank's share out of a whole weight. A coded one keeps its own codes and scales."""

import torch
from torch.nn.functional import pad

from megac.ir.graph import Format, Parameter, Share
from megac.quantise.coded import Coded, Use
from megac.quantise.lossless import lossless


@torch.inference_mode(False)  # it outlives the call
def share_of(whole: torch.Tensor, share: Share, own: Parameter, rank: int, device: torch.device) -> torch.Tensor:
    """`whole` has the form that the graph knows. It may be plain for a lossless share, which is packed here."""
    places, repeated = torch.from_numpy(share.places[rank]), share.repeated[rank] if share.repeated else 0
    use = Use(False, ("columns" if share.side == "columns" else "rows") if len(own.shape) == 3 else None)
    if isinstance(whole, Coded) and own.format and not own.format.lossless:
        made = Coded.empty(own.format, use, own.shape, getattr(torch, own.dtype), device)
        for expert in range(len(whole) if use.stack else 1):
            _copy_codes(whole, made, expert, share.side == "rows", places.to(whole.device), repeated)
        return made
    plain = whole.dense() if isinstance(whole, Coded) else whole.detach()
    plain = plain.flatten() if share.side == "elements" else plain
    taken = plain.index_select(-2 if share.side == "rows" else -1, places.to(plain.device))
    taken[..., :repeated] = 0
    return lossless(taken, use, device) if own.format else taken.to(device, getattr(torch, own.dtype)).contiguous()


def _copy_codes(whole: Coded, made: Coded, expert: int, by_rows: bool, places: torch.Tensor, repeated: int) -> None:
    (codes, scales, zeros), format = whole.read(expert), whole.format
    groups = torch.arange(codes.shape[1], device=codes.device)  # of each column, in the end
    groups = groups if whole.order is None else whole.order.view(-1, 2, len(groups))[expert, 0].long()
    groups = groups // (format.group or len(groups))
    if by_rows:
        codes, scales, zeros = codes[places], scales[places], None if zeros is None else zeros[places]
    else:
        groups = _padded(groups[places], made.format, made.shape[-1])
        codes = pad(codes[:, places], (0, len(groups) - len(places)))
        codes[:, :repeated] = format.zero_code if zeros is None else zeros[:, groups[:repeated]]
        own = groups.sort().values[:: made.format.group or len(groups)]
        scales, zeros = scales[:, own], None if zeros is None else zeros[:, own]
    if format.ordered:
        made.sort_by(groups.to(made.device), expert)
    made.write(
        expert, 0, codes.to(made.device), scales.to(made.device), None if zeros is None else zeros.to(made.device)
    )


def _padded(groups: torch.Tensor, format: Format, columns: int) -> torch.Tensor:
    """In activation order, with those of the columns that fill each group up to whole ones of the rank's format."""
    if not format.ordered:
        return groups
    lacking = -groups.bincount() % format.group
    lacking[-1] += columns - len(groups) - int(lacking.sum())
    return torch.cat([groups, torch.repeat_interleave(lacking)])
