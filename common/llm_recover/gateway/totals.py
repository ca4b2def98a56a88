"""Adds the counters of earlier engines to those of the present one, so that none ever falls.

It works on the lines of Prometheus's text format: a parser would hold the streams up for longer.
"""

from dataclasses import dataclass, field

_TYPE = b"# TYPE "
_HELP = b"# HELP "
# The series of each type of metric that only grow, by how their names end.
_GROWING = {
    b"counter": (b"",),
    b"histogram": (b"_bucket", b"_count", b"_sum"),
    b"summary": (b"_count", b"_sum"),
}


@dataclass
class _Family:
    head: list[bytes] = field(default_factory=list)  # its HELP and TYPE
    endings: tuple[bytes, ...] = ()
    growing: dict[bytes, float] = field(default_factory=dict)  # by name and labels
    other_lines: list[bytes] = field(default_factory=list)


class Totals:
    """What an engine counted after its last scrape is lost with it."""

    def __init__(self) -> None:
        self.text = b""
        self._earlier: dict[bytes, _Family] = {}

    def begin_next_engine(self) -> None:
        families = _parse(self.text)
        self._earlier = {name: family for name, family in families.items() if family.growing}

    def update(self, text: bytes) -> None:
        """With the present engine's own metrics."""
        if not self._earlier:
            self.text = text
            return
        families = _parse(text)
        for name, earlier in self._earlier.items():
            growing = families.setdefault(name, _Family(earlier.head)).growing
            for series, value in earlier.growing.items():
                growing[series] = growing.get(series, 0) + value
        self.text = b"".join(line + b"\n" for each in families.values() for line in _lines_of(each))


def _parse(text: bytes) -> dict[bytes, _Family]:
    families = {b"": (family := _Family())}
    for line in filter(None, text.split(b"\n")):
        if line.startswith((_HELP, _TYPE)):
            name, _, rest = line[len(_TYPE) :].partition(b" ")
            family = families.setdefault(name, _Family())
            family.head.append(line)
            if line.startswith(_TYPE):
                family.endings = _GROWING.get(rest.strip(), ())
        elif (sample := _sample_in(line)) and sample[0].partition(b"{")[0].endswith(family.endings):
            family.growing[sample[0]] = sample[1]
        else:
            family.other_lines.append(line)
    return families


def _sample_in(line: bytes) -> tuple[bytes, float] | None:
    """None for a comment, and for a line with a timestamp, which neither engine writes."""
    series, _, value = line.rpartition(b" ")
    if line.startswith(b"#") or not (series.endswith(b"}") or b" " not in series):
        return None
    try:
        return series, float(value)
    except ValueError:
        return None


def _lines_of(family: _Family) -> list[bytes]:
    growing = [b"%s %a" % sample for sample in family.growing.items()]
    return [*family.head, *growing, *family.other_lines]
