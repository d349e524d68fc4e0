"""What can go wrong when a schedule runs."""

# These depend on the order of events, and only a run shows them.
ORDER = (
    *("deadlock", "stale-read", "too-new-read", "stale-tag", "lost-tag"),
    *("stale-route", "lost-route", "stale-cache", "lost-cache", "stale-exchange", "lost-exchange"),
)
# These go wrong in any order, or come from the launch.
FORM = (
    *("unwritten", "torn", "bounds", "alias", "garbage", "coverage", "never-stops", "resources", "ring", "undefined"),
    *("no-expert", "straddle", "miscoded"),
)


class Failure(Exception):
    def __init__(self, kind, description):
        super().__init__(f"{kind}: {description}")
        self.kind, self.description = kind, description


def require(condition, kind, description):
    if not condition:
        raise Failure(kind, description)
