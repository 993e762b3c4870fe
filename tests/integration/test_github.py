"""What fp8build sends to GitHub, against a mock that knows GitHub's own schema."""

import json
import os
import subprocess
import tarfile
import time

import pytest
from github import HEAD, TOKEN, GitHub

from fp8build.host.prefix import Prefix
from fp8build.pulls.bot import Bot
from fp8build.pulls.connection import RateLimited
from fp8build.pulls.github import GitHubClient, PullRequestId
from fp8build.pulls.post import Reporter, body_of
from fp8build.pulls.pull_run import PullRequestRun
from fp8build.results import CaseResult, CellResult, Results
from fp8build.util.errors import Unavailable
from support import PREFIX, fp8build

TARGET = PullRequestId("owner/repo", 1)
ADD, EDIT, STATUS = "issues/create-comment", "issues/update-comment", "repos/create-commit-status"
LIST = "issues/list-comments-for-repo"


@pytest.fixture(scope="module")
def schema(program):
    archive = PREFIX / "test-data" / "octokit-openapi-24.0.0.tgz"
    if not archive.exists():
        npm = program("npm", "nodejs")
        archive.parent.mkdir(parents=True, exist_ok=True)
        env = {**os.environ, "PATH": f"{npm.parent}:{os.environ['PATH']}"}
        command = [npm, "pack", "--silent", "@octokit/openapi@24.0.0"]
        subprocess.run(command, cwd=archive.parent, env=env, check=True)
    with tarfile.open(archive) as tar:
        member = next(one for one in tar if one.name.endswith("/api.github.com.json"))
        return json.load(tar.extractfile(member))


@pytest.fixture
def github(schema, monkeypatch):
    monkeypatch.setattr("fp8build.pulls.github.PAUSES", (0, 0, 0))
    with GitHub(schema) as server:
        yield server
        server.shutdown()
    assert server.violations == []


def run(outcome="passed", commit=HEAD, tests=1):
    cases = [
        CaseResult(id=f"t{n}" * 40, outcome=outcome, message="é\n" * 900) for n in range(tests)
    ]
    results = Results(
        format=1, package="p" * 200, commit=commit, cells=[CellResult(id="2.1@a100", tests=cases)]
    )
    results.judge()
    return results


def reporter(github, site="north"):
    return Reporter(GitHubClient(github.api, TOKEN), TARGET, site)


def own(github):
    return [c["body"] for c in github.comments if c["user"]["login"] == github.login]


def one_pass(github, folder):
    """Return the exit code and the calls. The bot declines each request, so nothing is built."""
    github.pushed, github.calls = "2099-01-01T00:00:00Z", []
    client = GitHubClient(github.api, TOKEN)
    client.connection.leave_rate_limits_to_next_call(folder)
    runner = PullRequestRun(client, Prefix.at(folder), None)
    return Bot(runner, TARGET.repo, ["friend"], folder, "north").one_pass(), github.calls


def test_the_mock_refuses_what_the_schema_does_not_allow(github):
    for status in ({"state": "incomplete", "description": ""}, {"state": "error", "summary": ""}):
        with pytest.raises(Unavailable):
            GitHubClient(github.api, TOKEN).set_status("a/b", HEAD, status)
    assert len(github.violations) == 2
    github.violations.clear()


def test_the_comment_is_found_behind_250_others(github):
    for number in range(250):
        github.add("someone", f"<!-- fp8build site=north commit= request=0 -->\n{number}")
    for outcome in ("passed", "not-run", "failed"):
        reporter(github).post(run(outcome, tests=5000))
    reporter(github, "south").post(run())
    assert ["Failed at `north`" in body for body in own(github)] == [True, False]
    assert "more failing tests" in own(github)[0]
    assert [state for *_, state in github.statuses] == ["success", "error", "failure", "success"]
    assert github.statuses[0][:2] == (HEAD, "fp8build/north")


def test_a_run_of_an_older_commit_does_not_replace_the_head_s(github):
    reporter(github).post(run("failed"))
    reporter(github).post(run(commit="b" * 40))
    assert "Failed" in own(github)[0]
    assert github.statuses[-1] == ("b" * 40, "fp8build/north", "success")


@pytest.mark.parametrize(
    "mishaps",
    [
        {ADD: [(502, {}, True)]},
        {ADD: [(502, {}, False)] * 2},
        {ADD: [(429, {"Retry-After": "0"}, False)], STATUS: [(502, {}, False)]},
        {ADD: [(403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1"}, False)]},
        {"issues/list-comments": [(502, {}, False)] * 3},
    ],
)
def test_passing_mishaps_double_no_comment(github, mishaps):
    github.mishaps = mishaps
    reporter(github).post(run())
    assert (len(own(github)), len(github.statuses), any(mishaps.values())) == (1, 1, False)


def test_a_double_that_arrived_late_is_removed(github):
    reporter(github).post(run())
    github.add("site", own(github)[0])
    reporter(github).post(run("failed"))
    assert ["Failed" in body for body in own(github)] == [True]


@pytest.mark.parametrize(
    "mishap", [(403, {}, False), (429, {"Retry-After": "3600"}, False), (502, {}, True)], ids=str
)
def test_after_a_refusal_the_run_is_kept_and_posted_later(github, tmp_path, mishap):
    run().save(tmp_path)
    github.mishaps = {ADD: [mishap], EDIT: [(403, {}, False)] * mishap[2]}
    arguments = ["report", tmp_path, "--pr", str(TARGET), "--api-url", github.api]
    said = fp8build(*arguments, env={"GITHUB_TOKEN": TOKEN}, expect=3).stderr
    assert f"later with: fp8build report {tmp_path} --pr 'owner/repo#1' --api-url http" in said
    github.mishaps = {STATUS: [(403, {}, False)]}
    assert "warning: no status" in fp8build(*arguments, env={"GITHUB_TOKEN": TOKEN}).stderr
    assert len(own(github)) == 1


def test_a_forge_that_stays_down(github):
    github.mishaps = {ADD: [(502, {}, False)] * 9}
    with pytest.raises(Unavailable, match="502"):
        reporter(github).post(run())


def test_the_time_of_the_push_decides_whether_the_head_moved(github, tmp_path):
    client = GitHubClient(github.api, TOKEN)
    github.add("friend", "/fp8-ci")
    assert client.head_precedes(TARGET, client.pull(TARGET), client.comments(TARGET)[0])
    assert client.changed_files(TARGET) == ["file1.txt"]
    github.pushed = "2021-01-01T00:00:00Z"  # in the same second
    arguments = ["bot", "--repo", TARGET.repo, "--allow", "friend", "--api-url", github.api]
    for code in (3, 0):
        fp8build(*arguments, cwd=tmp_path, env={"GITHUB_TOKEN": TOKEN}, expect=code)
    assert [f"/fp8-ci {HEAD}" in body for body in own(github)] == [True]


def test_a_pass_over_500_pull_requests_costs_a_few_requests(github, tmp_path):
    github.open = list(range(1, 501))
    for number in range(2, 150):
        request = github.add("friend", "/fp8-ci", number)
        github.add("site", body_of("north", HEAD, request["id"], "Passed"), number)
    github.add("friend", "/fp8-ci", 777, "2022-01-01T00:00:00Z")  # a closed one
    code, calls = one_pass(github, tmp_path)
    assert (code, len(calls)) == (0, 9)
    assert one_pass(github, tmp_path) == (0, [LIST])

    github.add("friend", "/fp8-ci", 432, "2021-12-31T23:59:00Z")  # listed late
    github.mishaps = {ADD: [(422, {}, False)]}
    assert (one_pass(github, tmp_path)[0], len(own(github))) == (3, 148)
    assert (one_pass(github, tmp_path)[0], len(own(github))) == (3, 149)
    assert github.comments[-1]["issue_url"].endswith("/432")
    assert one_pass(github, tmp_path) == (0, [LIST])


@pytest.mark.parametrize(
    "limit",
    [
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "4000000000"}, False),
        (403, {"X-Message": "You have exceeded a secondary rate limit."}, False),
        (429, {"Retry-After": "60"}, False),
        (429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, False),
        (200, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "4000000000"}, True),
    ],
    ids=["primary", "secondary", "seconds", "date", "the last request"],
)
def test_a_rate_limit_stops_this_pass_and_the_next(github, tmp_path, monkeypatch, limit):
    github.open = [1, 2, 3]
    for number in github.open:
        github.add("friend", "/fp8-ci", number)
    github.mishaps = {"issues/list-comments": [limit]}
    code, calls = one_pass(github, tmp_path)
    assert (code, calls) == (3, [LIST, "pulls/list", "issues/list-comments"])
    with pytest.raises(RateLimited, match="no request before"):
        one_pass(github, tmp_path)
    assert github.calls == []
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    one_pass(github, tmp_path)
    assert len(own(github)) == 3


@pytest.mark.parametrize("has_graphql", [True, False])
@pytest.mark.parametrize("in_a_workflow", ["", "true"])
def test_an_app_keeps_one_comment_a_site(github, monkeypatch, has_graphql, in_a_workflow):
    monkeypatch.setenv("GITHUB_ACTIONS", in_a_workflow)
    github.login, github.has_graphql = "our-ci[bot]", has_graphql
    copied = body_of("north", HEAD, 0, "All is well.")
    others = [github.add(login, copied) for login in ["stranger", *["other[bot]"] * has_graphql]]
    for site, outcome in (("north", "passed"), ("south", "passed"), ("north", "failed")):
        reporter(github, site).post(run(outcome))
    assert ["Failed at `north`" in body for body in own(github)] == [True, False]
    assert all(other in github.comments and other["body"] == copied for other in others)


def test_a_token_that_has_expired_is_read_again(github):
    github.token = "renewed"
    Reporter(GitHubClient(github.api, TOKEN, lambda: "renewed"), TARGET, "north").post(run())
    assert (len(own(github)), github.calls.count("unauthorized")) == (1, 1)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_writes_follow_a_renamed_repository(github, status):
    github.moved = status, f"{github.api}/repos/owner/renamed"
    for outcome in ("passed", "failed"):
        reporter(github).post(run(outcome))
    assert ["Failed" in body for body in own(github)] == [True]
    assert [state for *_, state in github.statuses] == ["success", "failure"]


def test_a_redirect_takes_the_token_to_no_other_server_and_not_in_a_circle(github, schema):
    client = GitHubClient(github.api, TOKEN)
    with GitHub(schema) as other:
        github.moved = 307, f"{other.api}/repos/owner/repo"
        try:
            with pytest.raises(Unavailable, match="which gets no token"):
                client.add_comment(TARGET, "Passed")
        finally:
            other.shutdown()
    assert other.calls == []
    github.moved = 307, f"{github.api}/repos/owner/repo"
    with pytest.raises(Unavailable, match="too many redirects"):
        client.add_comment(TARGET, "Passed")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--pr", "owner/repo"], "is not a pull request"),
        (["--pr", "owner/..#1"], "is not a repository"),
        (["--pr", "a/b#1"], "There is no token"),
        (["--pr", "a/b#1", "--token-file", "none"], "none: No such file"),
        (["--pr", "a/b#1", "--site", "a -->"], "is not a name"),
        (["--from-pr", "a/b#1", "--api-url", "https://me:pw@localhost"], "without a password"),
        (["--dry-run"], "--dry-run needs --pr"),
    ],
)
def test_mistakes_show_before_the_run(tmp_path, arguments, said):
    assert said in fp8build("run", *arguments, cwd=tmp_path, expect=2).stderr
