from dataclasses import replace

import pytest

from handrail.check.report import check_model
from handrail.check.verify_report import verify_report
from tests.support.uploads import small, upload_adapter

pytestmark = pytest.mark.once


def test_each_verdict_comes_with_the_served_plan_and_nothing_of_the_users(tmp_path):
    upload_adapter(tmp_path / "acme-adapter", tmp_path / "acme-base", model=small())
    settings = {"runner": "packed", "api_key": "acme-key-0123456789"}
    report = check_model(str(tmp_path / "acme-adapter"), settings, question="Is acme for sale?", verify=True)
    differing = replace(report, verification=report.verification | {"agrees": False, "token_difference": "acme"})
    agrees, differs = verify_report(report), verify_report(differing)
    assert "Verdict: agrees with" in agrees and "Verdict: differs from" in differs and "Token ids: differ" in differs
    assert f"Plan: {report.plan['summary']}; runner packed" in agrees
    assert f"Largest difference: {report.verification['largest_difference']:.2g} (up to 0.01 is allowed)" in agrees
    assert {"parts", "step_seconds"} < report.verification["plan"].keys()

    unloaded = verify_report(replace(report, verification=None, fault="acme failed to load."))
    unopened = verify_report(check_model(str(tmp_path / "acme-absent"), {}, verify=True))
    assert "Plan: " in unloaded and all("Verdict: not verified" in text for text in (unloaded, unopened))
    assert "acme" not in agrees + differs + unloaded + unopened
