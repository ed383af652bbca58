"""What the tests of `gg.compare` share."""

import functools
import re

import numpy as np

import ggnb as gg
from support import models, needs


@functools.cache
def smollm2_reference():
    needs.module("transformers")
    return gg.from_transformers(models.hub_folder(), prompt=models.PROMPT)


def assert_healthy(report, share=0.9):
    assert report.ok, report
    assert report.checked > share * (report.checked + len(report.unchecked)), report


def only_finding(report, node, *words):
    """The report's one finding, which names `node` and has all the `words`."""
    assert len(report.findings) == 1, report
    (finding,) = report.findings
    assert finding.node == node, report
    for word in words:
        assert word in f"{finding.message} {finding.fix}", report
    return finding


def tried(finding, trace, ref=None):
    """Run the "what if" of a finding's fix."""
    call = re.search(r"\(What if: (.*)\)$", finding.fix)[1]
    return eval(call, {"gg": gg, "np": np, "trace": trace, "ref": ref})
