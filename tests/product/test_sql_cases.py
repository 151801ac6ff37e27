"""Runs every case in sql/cases through the checks of its suite."""

import pytest
from support.cases import FOLDER, read_cases
from support.suites import SUITES

pytestmark = pytest.mark.filterwarnings("ignore:The query does not read")


def parameters(path):
    cases = list(read_cases(path))
    (suite,) = {case.get("suite") for case in cases}
    assert all(any(check.takes(case) for check in SUITES[suite]) for case in cases), f"{path} has a case with no check"
    for check in SUITES[suite]:
        for number, case in enumerate(filter(check.takes, cases)):
            for repeat, run in enumerate(case.runs()):
                is_quick = check.step and number % check.step == 0 and repeat == 0
                name = f"{case.file}: {case.title}: {check.run.__name__}" + (f" {repeat}" if repeat else "")
                yield pytest.param(check, run, id=name, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(
    ("check", "case"), [each for path in sorted(FOLDER.rglob("*.sql")) for each in parameters(path)]
)
def test_case(check, case, tmp_path):
    check.run(case, tmp_path)
