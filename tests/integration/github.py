"""A mock of GitHub. It takes what GitHub's published schema allows, and gives its examples."""

import copy
import http.server
import json
import re
import threading
from urllib.parse import parse_qsl, urlencode, urlsplit

import jsonschema

HEAD, TOKEN = "a" * 40, "not-a-real-token"


class GitHub(http.server.ThreadingHTTPServer):
    def __init__(self, schema):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.schema, self.api = schema, f"http://127.0.0.1:{self.server_port}/api/v3"
        self.comments, self.statuses, self.calls, self.violations = [], [], [], []
        self.pushed = "2020-01-01T00:00:00Z"
        self.open, self.login, self.token = [1], "site", TOKEN  # a login with [bot] is an App's
        self.has_graphql, self.moved = True, None  # where owner/repo is redirected, and how
        self.mishaps = {}  # for an operation: (status, headers, whether it takes effect) in turn
        threading.Thread(target=self.serve_forever).start()

    def resolved(self, item):
        while "$ref" in item:
            parts, item = item["$ref"].split("/")[1:], self.schema
            for part in parts:
                item = item[part]
        return item

    def example(self, name, **changes):
        value = copy.deepcopy(self.schema["components"]["examples"][name]["value"])
        return {**(value[0] if isinstance(value, list) else value), **changes}

    def add(self, login, body, number=1, when="2021-01-01T00:00:00Z"):
        id = 1 + max((c["id"] for c in self.comments), default=0)
        facts = {"id": id, "body": body, "created_at": when, "updated_at": when}
        facts["issue_url"] = f"{self.api}/repos/owner/repo/issues/{number}"
        self.comments.append(comment := self.example("issue-comment", **facts))
        comment["user"]["login"] = login
        return comment

    def operation(self, method, path, query, body):
        """Checks the request, and returns the operation's id and its path's values."""
        if (method, path) == ("post", "/api/graphql"):
            assert re.sub(r"\s|^query", "", body["query"]) == "{viewer{login}}"
            return "graphql", {}
        for template, methods in self.schema["paths"].items():
            match = re.fullmatch(
                re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template.replace("-team}", "}")), path
            )
            if match and method in methods:
                break
        else:
            raise jsonschema.ValidationError(f"there is no {method} {path}")
        given, operation = {**match.groupdict(), **query}, methods[method]
        parameters = {p["name"]: p for p in map(self.resolved, operation.get("parameters", []))}
        for name, text in given.items():
            schema = parameters[name]["schema"]
            jsonschema.Draft4Validator(schema).validate(
                int(text) if schema.get("type") == "integer" else text
            )
        if "requestBody" in operation:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            jsonschema.Draft4Validator({**schema, "additionalProperties": False}).validate(body)
        return operation["operationId"], given

    def answer(self, id, given, body):
        pull = self.example("pull-request", number=1)
        pull["head"]["sha"] = HEAD
        number = given.get("issue_number")
        own = [
            comment for comment in self.comments if str(comment["id"]) == given.get("comment_id")
        ]
        if id in ("issues/create-comment", "issues/update-comment"):
            assert len(body["body"]) <= 65536
            (comment := own[0] if own else self.add(self.login, "", number)).update(body)
            return comment
        if id == "issues/delete-comment":
            return self.comments.remove(own[0])
        if id == "repos/create-commit-status":
            assert len(body["description"]) <= 140
            self.statuses.append((given["sha"], body["context"], body["state"]))
            return self.example("status")
        if id == "issues/list-comments-for-repo":
            new = [c for c in self.comments if c["updated_at"] >= given.get("since", "")]
            return sorted(new, key=lambda c: c["updated_at"], reverse=given["direction"] == "desc")
        if id == "pulls/list":
            brief = {side: {"sha": HEAD, "ref": "main"} for side in ("head", "base")}
            return [{"number": number, **brief} for number in self.open]
        return {
            "users/get-authenticated": {"login": self.login},
            "graphql": {"data": {"viewer": {"login": self.login}}},
            "pulls/get": pull,
            "pulls/list-files": [self.example("diff-entry-items")],
            "issues/list-comments": [
                c for c in self.comments if c["issue_url"].endswith(f"/{number}")
            ],
            "repos/list-activities": [
                self.example("activity-items", after=HEAD, timestamp=self.pushed)
            ],
        }[id]


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        server, url = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        query = dict(parse_qsl(url.query))
        if self.headers["Authorization"] != f"token {server.token}":
            server.calls.append("unauthorized")
            return self.reply(401, {}, {"message": "Bad credentials"})
        if server.moved and "/repos/owner/repo/" in self.path:
            status, address = server.moved
            location = address + self.path.partition("/repos/owner/repo")[2]
            return self.reply(status, {"Location": location}, {"message": "Moved Permanently"})
        try:
            id, given = server.operation(
                self.command.lower(), url.path.removeprefix("/api/v3"), query, body
            )
            server.calls.append(id)
            if id == "users/get-authenticated" and server.login.endswith("[bot]"):
                return self.reply(403, {}, {"message": "Resource not accessible by integration"})
            if id == "graphql" and not server.has_graphql:
                return self.reply(404, {}, {"message": "Not Found"})
            mishaps = server.mishaps.get(id)
            status, headers, effect = mishaps.pop(0) if mishaps else (200, {}, True)
            answer = server.answer(id, given, body) if effect else None
        except (AssertionError, KeyError, ValueError, jsonschema.ValidationError) as error:
            server.violations.append(f"{self.command} {self.path}: {error!r}")
            status, headers = 422, {}
        if status != 200:
            answer = {"message": headers.get("X-Message", "No.")}
        elif isinstance(answer, list):
            size, page = min(100, int(query.get("per_page", 30))), int(query.get("page", 1))
            if len(answer) > size * page:
                following = urlencode({**query, "page": page + 1})
                link = f"{server.api}/repositories/1/elsewhere?{following}"
                headers = {**headers, "Link": f'<{link}>; rel="next"'}
            answer = answer[size * (page - 1) : size * page]
        return self.reply(status, headers, answer)

    def reply(self, status, headers, answer):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass
