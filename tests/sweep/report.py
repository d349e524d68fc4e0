"""The verdicts as Markdown, between the markers in docs/models.md."""

import re
import textwrap
from collections import Counter, defaultdict

import transformers

from tests.sweep.verdict import CRASHED, FAILURES, MATCHES, REFUSED, UNBUILDABLE, WRONG

START, END = "<!-- sweep -->", "<!-- /sweep -->"

# What a table can do without, so that types with one cause share a row.
_SHORTER = [
    (r",? (which megac cannot lower|so megac cannot compile it)", ""),
    (r"\s(Run (it|this model) with transformers|It may branch on|megac compiles decoder).*", ""),
    (r"^Layer \d+ of \w+", "A layer"),
    (r"^\w+(ForCausalLM|ForConditionalGeneration|LMHead\w*|Decoder)( \(\w+\))?", "The model"),
    (r"^\w+Attention\b", "Attention"),
    (r"^[\w.]+\.\d+(?= )", "A layer"),
    (r"^(?:\w+\.)*([a-z_]\w*)(?= )", r"`\1`"),  # a module's own name, without its path
    (r"\.$", ""),
]


def summary(verdicts):
    counts = Counter(verdict.kind for verdict in verdicts.values())
    others = "".join(f", {counts[kind]} {kind}" for kind in FAILURES if counts[kind] and kind not in (WRONG, CRASHED))
    return (
        f"Of {len(verdicts)} model types in transformers {transformers.__version__}: {counts[MATCHES]} matching, "
        f"{counts[REFUSED]} refused, {counts[UNBUILDABLE]} that transformers cannot build or run, "
        f"{counts[WRONG]} wrong, {counts[CRASHED]} crashed{others}."
    )


def markdown(verdicts):
    def of(*kinds):
        return {name: verdict for name, verdict in sorted(verdicts.items()) if verdict.kind in kinds}

    sections = {
        "Failing": _table("Failure", {name: f"{v.kind}: {v.detail}" for name, v in of(*FAILURES).items()}),
        "Matching": _wrapped(_names(of(MATCHES))),
        "Refused": _table("Reason", {name: short_reason(v.detail) for name, v in of(REFUSED).items()}),
        "Not built or run by transformers": _table("Its error", {n: v.detail for n, v in of(UNBUILDABLE).items()}),
    }
    parts = [f"### {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join([summary(verdicts), *parts])


def rewrite(path, verdicts):
    before, start, rest = path.read_text(encoding="utf-8").partition(START + "\n")
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{path} needs a line {START}, and a line {END} after it.")
    path.write_text(f"{before}{start}{markdown(verdicts)}\n{end}{after}", encoding="utf-8")


def short_reason(message):
    message = " ".join(message.split())
    for pattern, replacement in _SHORTER:
        message = re.sub(pattern, replacement, message)
    return message


def _table(heading, reasons):
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[_cell(reason)].append(name)
    rows = [f"| {reason} | {_names(names)} |" for reason, names in sorted(groups.items(), key=lambda g: -len(g[1]))]
    return "\n".join([f"| {heading} | Types |", "|---|---|", *rows]) if rows else ""


def _cell(text):
    text = re.sub(r"(?<![\w.])(/[\w.+-]+)+/", "", text)  # folders of this machine
    return re.sub(r"([|<*])", r"\\\1", textwrap.shorten(text, 160, placeholder=" ..."))


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _wrapped(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)
