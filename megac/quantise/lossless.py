"""bf16 matrices in 12 bits, with every bit kept.

A weight's low byte is stored as it is. Its high byte is a sign and the exponent's top seven bits, and those hardly
vary within a row. So a nibble holds the sign, and three bits to add to the row's *base*: that spans 16 binades.

A *record* holds 128 columns of a unit's 8 rows:

    8 bases | 4 patches of 16 bits | 1,024 low bytes | 1,024 nibbles

The weights lie as the tensor cores take them: [strip of 64 columns][lane][16], where lane 4r + q has columns 2q and
2q + 1 of each 8 in row r. In a word of nibbles, the mask 0x87878787 leaves the signs and offsets of its first four
weights, and after a rotation by four bits, those of the other four.

About one weight in 10,000 lies outside its span. Its nibble still gives the right low three bits, and a *patch* holds
its place, times 16, and which of the other four bits to flip. A record that needs more than four is *spilled*: a
line of a second tensor has the flips for each of its high bytes, and in place of patches it has that line's number,
with bit 63 set.
"""

import torch
from torch.nn.functional import pad

from megac.ir import block
from megac.ir.graph import Format
from megac.quantise.coded import Coded, Use

LOSSLESS = Format("lossless", 0, False)

_MOST_SPILLED = 1 / 8  # of a matrix's records. The kernel waits for each, which soon costs more than the bytes save.
_WEIGHTS = block.UNIT_ROWS * block.RECORD_COLUMNS
_PARTS = (block.UNIT_ROWS, 8, _WEIGHTS, _WEIGHTS // 2)  # a record's bytes
_PATCHES = 4
_SPAN = 8
_PIECE = 1 << 24  # numbers that are packed at a time


class Lossless(Coded):
    """`codes` is uint8 [units, records, bytes]. It has no scales, and in their place the spilled lines.

    Columns that only pad hold some finite number.
    """

    def pays(self) -> bool:
        """Whether it is smaller than in bf16, and quicker."""
        smaller = self.codes.nbytes + self.scales.nbytes < 2 * self.numel()
        return smaller and len(self.scales) <= _MOST_SPILLED * self.codes.shape[:2].numel()

    def _units(self, units: slice) -> torch.Tensor:
        bases, patches, low, nibbles = self.codes[units].flatten(0, 1).split(_PARTS, 1)
        words = nibbles.unflatten(1, (-1, 4))
        high = torch.stack([words & 0x87, words << 4 & 0x80 | words.roll(1, 2) >> 4 & 7], 2).flatten(1)
        high.view(len(high), 2, block.UNIT_ROWS, -1).add_(bases[:, None, :, None])
        patches = patches.clone(memory_format=torch.contiguous_format).view(torch.int16)
        flips = torch.zeros_like(high).scatter_add_(1, (patches >> 4 & _WEIGHTS - 1).long(), (patches & 15).byte() << 3)
        spilled = patches[:, -1] < 0
        flips[spilled] = self.scales[patches.view(torch.int32)[spilled, 0]]
        bits = torch.stack([low, high ^ flips], 2).view(torch.bfloat16).view(-1, self.codes.shape[1], 2, 8, 4, 8, 2)
        return bits.permute(0, 3, 1, 2, 5, 4, 6).flatten(2).flatten(0, 1)[:, : self.stored_shape[-1]]


@torch.inference_mode(False)
def lossless(weight: torch.Tensor, use: Use, device: torch.device) -> Lossless:
    """Only a piece of the weight is ever on the device, where it is rounded to bf16 if it is not that."""
    shape = tuple(weight.shape)
    records = -(-use.stored_shape(shape, LOSSLESS)[-1] // block.RECORD_COLUMNS)
    codes = torch.empty(use.units(shape, LOSSLESS), records, block.RECORD_BYTES, dtype=torch.uint8, device=device)
    matrices = weight.detach().mT if use.transposed else weight.detach()
    matrices = matrices if weight.dim() == 3 else matrices[None]
    step = max(1, _PIECE // (_WEIGHTS * records)) * block.UNIT_ROWS
    spills, done, lines = [codes.new_empty(0, _WEIGHTS)], 0, 0
    for experts in matrices.split(max(1, step // matrices.shape[1])) if not weight.is_meta else ():
        for piece in experts.split(step, 1):
            packed, spilled = _records(piece.to(device, torch.bfloat16), records, lines)
            codes.flatten(0, 1)[done : done + len(packed)] = packed
            done, lines = done + len(packed), lines + len(spilled)
            spills.append(spilled)
    return Lossless(codes, torch.cat(spills), LOSSLESS, use, shape, torch.bfloat16)


def _records(matrices: torch.Tensor, records: int, first_line: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For [matrices, rows, columns]: the records, and the lines of those that are spilled."""
    _, rows, columns = matrices.shape
    bits = pad(matrices.view(torch.int16), (0, records * block.RECORD_COLUMNS - columns, 0, -rows % block.UNIT_ROWS))
    low, high = bits.contiguous().view(torch.uint8).view(-1, records, block.RECORD_COLUMNS, 2).unbind(3)
    bases = _bases(high & 127)
    if columns < bits.shape[2]:
        real = torch.arange(bits.shape[2], device=bits.device).view(records, -1) < columns
        high = high.where(real, bases)
    offsets = (high & 127) - bases & 7
    low, nibbles, flips = map(_by_lanes, (low, high & 128 | offsets, (high & 127 ^ bases + offsets) >> 3))

    spilled = (flips > 0).sum(1, dtype=torch.int16) > _PATCHES
    places = torch.arange(_WEIGHTS, dtype=torch.int16, device=bits.device)
    patches = ((places << 4 | flips) * (flips > 0)).topk(_PATCHES).values.view(torch.int64)
    patches = patches.where(~spilled[:, None], (spilled.cumsum(0)[:, None] + (first_line - 1)) | -(1 << 63))
    first, second = nibbles.unflatten(1, (-1, 2, 4)).unbind(2)
    words = first | second >> 4 | (second.roll(-1, 2) & 7) << 4
    bases = bases.view(-1, block.UNIT_ROWS, records).mT.flatten(0, 1)
    return torch.cat([bases, patches.view(torch.uint8), low, words.flatten(1)], 1), flips[spilled] << 3


def _bases(exponents: torch.Tensor) -> torch.Tensor:
    """The span ends at a row's largest exponent. If that is an outlier, it ends at the next one below."""
    largest = exponents.amax(2, keepdim=True)
    tops = largest, (exponents * (exponents < largest)).amax(2, keepdim=True)
    first, second = (top.clamp(min=_SPAN - 1) - (_SPAN - 1) for top in tops)
    misses = [(exponents - base >= _SPAN).sum(2, keepdim=True, dtype=torch.uint8) for base in (first, second)]
    return first.where(misses[0] <= misses[1], second)


def _by_lanes(octets: torch.Tensor) -> torch.Tensor:
    """From [rows, records, columns] to a line for each record."""
    return octets.view(-1, 8, octets.shape[1], 2, 8, 4, 2).permute(0, 2, 3, 1, 5, 4, 6).reshape(-1, _WEIGHTS)
