"""A real Gitea on loopback, and repositories on it."""

import base64
import json
import subprocess

import requests

from lab import wait_for
from support import ROOT, new_shell

USERS = ("owner", "north", "south", "stranger")


class Gitea:
    def __init__(self, folder, env):
        def forge(*arguments):
            command = [ROOT / "ci/forge", arguments[0], folder, *arguments[1:]]
            return subprocess.run(command, env=env, check=True, stdout=-1, text=True).stdout.strip()

        self.api = forge("start").partition("=")[2]
        self.tokens = {name: forge("user", name) for name in USERS}

    def call(self, user, method, path, **body):
        headers = {"Authorization": f"token {self.tokens[user]}"}
        answer = requests.request(
            method, self.api + path, json=body or None, headers=headers, timeout=60
        )
        assert answer.ok, answer.text
        return answer.json() if answer.content else None

    def env(self, user):
        return {"GITHUB_API_URL": self.api, "GITHUB_TOKEN": self.tokens[user]}


class Project:
    """A repository that north may write to. Its checkout is `folder`."""

    def __init__(self, gitea, folder, name, private=False):
        self.gitea, self.folder, self.name = gitea, folder, f"owner/{name}"
        self.path, self.pr = f"/repos/{self.name}", f"{self.name}#1"
        gitea.call(
            "owner", "POST", "/user/repos", name=name, private=private, default_branch="main"
        )
        gitea.call("owner", "PUT", f"{self.path}/collaborators/north", permission="write")
        new_shell("git init -q -b main", cwd=folder)
        self.push("main")
        wait_for(lambda: not gitea.call("owner", "GET", self.path)["empty"])

    def push(self, branch="change"):
        address = self.gitea.api.replace("api/v1", self.name)
        basic = base64.b64encode(f"owner:{self.gitea.tokens['owner']}".encode()).decode()
        git = "git -c user.name=A -c user.email=a@example.org"
        git += f" -c 'http.extraHeader=Authorization: Basic {basic}'"
        dated = "GIT_COMMITTER_DATE=2001-01-01T00:00:00Z"
        script = (
            f"git add -A; {dated} {git} commit -qm change; {git} push -q {address} HEAD:{branch}"
        )
        self.head = new_shell(f"{script}; git rev-parse HEAD", cwd=self.folder).strip()

    def open(self):
        self.push()
        self.gitea.call(
            "owner", "POST", f"{self.path}/pulls", title="A change", head="change", base="main"
        )
        self.settle()

    def settle(self):
        """Gitea notes a push a moment later."""
        timeline = f"{self.path}/issues/1/timeline"
        wait_for(lambda: self.head in json.dumps(self.gitea.call("owner", "GET", timeline)))
        wait_for(
            lambda: (
                self.gitea.call("owner", "GET", f"{self.path}/pulls/1")["head"]["sha"] == self.head
            )
        )

    def say(self, user, body):
        return self.gitea.call(user, "POST", f"{self.path}/issues/1/comments", body=body)["id"]

    def reports(self):
        comments = self.gitea.call("owner", "GET", f"{self.path}/issues/1/comments")
        return [
            (c["user"]["login"], c["body"]) for c in comments if c["user"]["login"] in USERS[1:3]
        ]

    def statuses(self):
        combined = self.gitea.call("owner", "GET", f"{self.path}/commits/{self.head}/status")
        return {one["context"]: one["status"] for one in combined["statuses"] or ()}
